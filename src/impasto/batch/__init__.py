"""A file of prompts to a folder of pictures or clips, in a run that can be killed and taken up again."""
