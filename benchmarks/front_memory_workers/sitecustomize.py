"""Lets the workers of `benchmarks.front_memory` answer the largest requests at once.

A worker reads each real job from its socket, and makes a tiny picture or clip in its place. That is enlarged to the
size that was asked for, and sent back. So the front process meets every byte that it would beside a real model.
"""

import sys
from dataclasses import replace

TINY = 32


def _install() -> None:
    import numpy as np
    from PIL import Image

    from impasto.catalog.inputs import Picture
    from impasto.messages import Done, Encode
    from impasto.worker.channel import Channel

    receive = Channel.receive
    send = Channel.send
    shapes = {}  # that were asked for, by job

    def shrunk(job):
        settings = job.settings
        shapes[job.id] = (settings.num_frames, settings.height, settings.width)
        picture = Picture.of(Image.new("RGB", (TINY, TINY)))
        inputs = replace(
            settings.inputs,
            references=(picture,) * len(settings.inputs.references),
            vision_inputs=(picture,) * len(settings.inputs.vision_inputs),
            canvas=None,
            mask=None,
        )
        frames = min(settings.num_frames, 5)
        return replace(job, settings=settings.derive(width=TINY, height=TINY, num_frames=frames, _inputs=inputs))

    def enlarged(job_id, output):
        """Noise, which makes the largest files. A clip repeats one frame, or its encoding would take too long."""
        if job_id not in shapes:
            return output
        frames, height, width = shapes[job_id]
        noise = np.frombuffer(np.random.default_rng(0).bytes(height * width * 3), np.uint8).reshape(height, width, 3)
        return replace(output, data=noise if output.data.ndim == 3 else np.broadcast_to(noise, (frames, *noise.shape)))

    def receive_shrunk(channel, lane):
        command = receive(channel, lane)
        if not isinstance(command, Encode):
            return command
        return replace(command, jobs=[job if job.id.startswith("warm-up") else shrunk(job) for job in command.jobs])

    def send_enlarged(channel, message):
        for outputs in (message.outputs, message.previews) if isinstance(message, Done) else ():
            outputs.update({job_id: enlarged(job_id, output) for job_id, output in outputs.items()})
        send(channel, message)

    Channel.receive = receive_shrunk
    Channel.send = send_enlarged


if "impasto.worker" in sys.orig_argv:
    _install()
