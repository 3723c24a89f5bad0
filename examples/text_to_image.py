"""Draw a picture: python examples/text_to_image.py --prompt "a red circle on a white background" """

from shared_flags import generate, make_parser, save_pictures

parser = make_parser(__doc__, model="demo", output="qwen_image_output.png")
parser.add_argument("--num-images-per-prompt", type=int)
args = parser.parse_args()

output = generate(args, num_outputs_per_prompt=args.num_images_per_prompt)
save_pictures(output.images, args.output)
