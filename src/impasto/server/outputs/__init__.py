"""The output store: pictures and ended video jobs, kept in S3 or in a folder so that they outlive the process."""
