"""Edit a picture: python examples/image_edit.py --image cat.png --prompt "turn this cat to a dog" """

from pathlib import Path

from shared_flags import generate, make_parser, save_pictures

from impasto import extract_images_from_outputs

parser = make_parser(__doc__, model="Qwen/Qwen-Image-Edit", output="edited_image.png")
parser.add_argument("--image", type=Path, nargs="+", required=True)
parser.add_argument("--num-outputs-per-prompt", type=int)
parser.add_argument("--layers", type=int, help="for Qwen-Image-Layered")
parser.add_argument("--input-resolution", type=int, help="the side of the square whose area the inputs are scaled to")
args = parser.parse_args()

output = generate(
    args,
    args.image,
    num_outputs_per_prompt=args.num_outputs_per_prompt,
    layers=args.layers,
    extra_args={"input_resolution": args.input_resolution},
)
save_pictures(extract_images_from_outputs([output]), args.output)
