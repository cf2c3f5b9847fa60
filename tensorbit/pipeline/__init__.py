"""What the Snakefile needs to know: which jobs there are, whether their files are sound, and what they cost.

Start at definitions.py, which has one record for each stage. session.py is what the rules talk to.
Nothing here imports torch, so that the workflow is parsed quickly.
"""
