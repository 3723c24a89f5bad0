"""The parts of `video_jobs` and `job_store`: what is decided about a stored job, and how it lies on disk."""
