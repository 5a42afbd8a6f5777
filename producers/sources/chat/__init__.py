"""From chat records, through a template, to tokens that know whether they carry a loss."""
