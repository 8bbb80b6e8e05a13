"""Writing facts into the weights, with ROME (Meng et al. 2022) and MEMIT (Meng et al. 2023)."""

from minillm.analysis.facts import Neighbour
from minillm.analysis.rome.editing import edit, edit_facts, make_edit
from minillm.analysis.rome.edits import Applied, Edit
from minillm.analysis.rome.result import Editing
from minillm.analysis.rome.settings import Settings

__all__ = ["Applied", "Edit", "Editing", "Neighbour", "Settings", "edit", "edit_facts", "make_edit"]
