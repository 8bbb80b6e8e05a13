"""A task is a module with a TASK, and a line here."""

from minillm.analysis.position.tasks import flenqa, kv, qa

TASKS = {"kv": kv.TASK, "qa": qa.TASK, "flenqa": flenqa.TASK}
