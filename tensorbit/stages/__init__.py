"""The work of each stage: a function of the stage's name, which reads other jobs' files and writes its own.

Start at context.py, which is what such a function is given. job.py calls it for a rule.
"""
