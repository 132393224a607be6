"""What can be known of a model without running it: shapes, data flow, and the role of each input."""
