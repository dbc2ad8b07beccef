"""The table of labels: one row for each name that an episode is given. The latest value of a name holds."""

from rolloutd.columns.layout import Array, Field, Json, Struct, Text

LABELS_LAYOUT = Struct((Field("eps_id", Array("int64")), Field("name", Text()), Field("value", Json())))

# The label that hides an episode from readers.
DISCARD = "discard"
