#!/usr/bin/env bash
# Unpack Debian's Python for arm64, and the runtime's wheels for aarch64, into the folder $1. It needs no root.
set -euo pipefail
root=$(realpath -m "$1")
apt_state="$root/apt"
mkdir -p "$apt_state/lists/partial" "$apt_state/archives/partial"
touch "$apt_state/status"

apt_options=(
  -qq
  -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
  -o Dir::State="$apt_state" -o Dir::State::status="$apt_state/status" -o Dir::Cache="$apt_state"
)
apt-get "${apt_options[@]}" update
apt-get "${apt_options[@]}" install --yes --download-only --no-install-recommends python3 libstdc++6
for package in "$apt_state"/archives/*.deb; do
  dpkg-deb --extract "$package" "$root"
done
rm -r "$apt_state"
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

version=$(readlink "$root/usr/bin/python3" | tr -dc '0-9.')
.venv/bin/python -m pip install --quiet --target "$root/wheels" --only-binary :all: --python-version "$version" \
  --platform manylinux_2_34_aarch64 --platform manylinux_2_31_aarch64 --platform manylinux_2_28_aarch64 \
  --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
  --constraint envs/constraints.txt --requirement envs/arm.txt
