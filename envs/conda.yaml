# conda env create -f envs/conda.yaml, in a checkout. See docs/workflow.md.
name: tensorbit
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable ..
