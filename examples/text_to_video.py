"""Make a clip, without sound: python examples/text_to_video.py --prompt "A cat playing piano" """

from pathlib import Path

import av
from shared_flags import generate, make_parser

parser = make_parser(__doc__, model="Wan-AI/Wan2.2-T2V-A14B-Diffusers", output="video_output.mp4")
parser.add_argument("--image", type=Path, nargs="+", help="the first frame, for a model that takes one")
parser.add_argument("--num-frames", type=int)
parser.add_argument("--fps", type=int)
parser.add_argument("--guidance-scale-high", type=float, help="guidance_scale_2, for a model with two transformers")
parser.add_argument("--boundary-ratio", type=float)
parser.add_argument("--flow-shift", type=float)
args = parser.parse_args()

output = generate(
    args,
    args.image,
    num_frames=args.num_frames,
    fps=args.fps,
    guidance_scale_2=args.guidance_scale_high,
    boundary_ratio=args.boundary_ratio,
    extra_args={"flow_shift": args.flow_shift},
    output_type="pil",
)
(frames,) = output.images
with av.open(str(args.output), "w") as container:
    stream = container.add_stream("h264", rate=round(output.multimodal_output["fps"]), options={"crf": "18"})
    stream.width, stream.height = frames[0].size
    for frame in frames:
        container.mux(stream.encode(av.VideoFrame.from_image(frame)))
    container.mux(stream.encode())
print(f"Saved {args.output}")
