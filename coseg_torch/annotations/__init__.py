"""Parse labels from files, other tools, the command line and Python, and validate them against the videos."""

from coseg_torch.annotations.argument_parser import LabelArgument
from coseg_torch.annotations.csv_reader import RejectedRow
from coseg_torch.annotations.csv_writer import write_labels
from coseg_torch.annotations.label import Label, list_categories
from coseg_torch.annotations.loading import LabelInputs, flatten_label_inputs, list_mask_paths
from coseg_torch.annotations.mask_reader import DAVIS_PALETTE
from coseg_torch.annotations.templates import make_template_labels
from coseg_torch.annotations.unannotated import UnannotatedPolicy
from coseg_torch.annotations.validation import apply_corrections, partition_label_file, resolve_labels

__all__ = [
    "DAVIS_PALETTE",
    "Label",
    "LabelArgument",
    "LabelInputs",
    "RejectedRow",
    "UnannotatedPolicy",
    "apply_corrections",
    "flatten_label_inputs",
    "list_categories",
    "list_mask_paths",
    "make_template_labels",
    "partition_label_file",
    "resolve_labels",
    "write_labels",
]
