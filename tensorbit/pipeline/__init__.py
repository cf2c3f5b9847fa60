"""What the Snakefile needs to know: which jobs there are, whether their files are sound, and what they cost.

Start at definitions.py, which lists the stages. session.py is what the rules talk to.
Nothing here imports torch, so that the workflow is parsed quickly.
"""
