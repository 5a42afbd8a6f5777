"""What `status`, `inspect`, `clean` and `configs` do. Nothing else imports these."""
