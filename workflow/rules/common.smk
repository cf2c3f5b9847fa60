from tensorbit.pipeline.session import Session

session = Session(config, workflow)


wildcard_constraints:
    folder=".+",


# These need the network, or take a moment: on a cluster they stay on the submit host.
localrules:
    check,
    download,
    report,
    compare,
