"""The small model's command line. It imports torch only once it has read its arguments."""

import argparse
from itertools import islice

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Continue a text with an untrained model.")
    parser.add_argument("text")
    prompt = list(parser.parse_args().text.encode())

    import torch
    from small_llm import Model, generate

    print(bytes(islice(generate(Model(), torch.tensor([prompt])), 32)))
