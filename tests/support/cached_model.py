"""A checkpoint under a hub's name, so that what a server stores about its model holds no path."""


def cached_as(name, checkpoint, cache):
    """The environment in which a server finds the checkpoint by that name, offline."""
    repository = cache / f"models--{name.replace('/', '--')}"
    commit = "0" * 40
    for folder in ("refs", "snapshots"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (repository / "snapshots" / commit).symlink_to(checkpoint)
    return {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
