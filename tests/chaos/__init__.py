"""`make chaos`: calls under random faults, with a recorded history that is then checked.

plan.py draws the calls and faults from a seed, run.py carries them out with tasks.py and
faults.py, history.py reads what happened, and checks.py holds it against the promises. A seed
fixes the plan, but not the timing.

Each worker, and the caller, reaches the locks through a faulty proxy of its own. The broker and
the result backend stay up, and Redis keeps its data.
"""
