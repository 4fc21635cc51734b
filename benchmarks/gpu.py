"""Run llama-bench on a GPU with a 7B-shaped model, and give generation as a share of the card's measured bandwidth."""

import argparse
import json
import time

from benchmarks import files
from benchmarks.architectures import random_model
from pyllama.backends.devices import default_devices, named_device
from pyllama.backends.gpu.backend import GpuDevice
from pyllama.backends.gpu.steps import Call
from pyllama.ggml import GgufFile

# Mistral 7B's, but for the vocabulary.
SHAPE = {"vocab_size": 49152, "max_position_embeddings": 8192, "hidden_size": 4096, "intermediate_size": 14336}
SHAPE |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
_GROUP_BYTES, _READS = 32 << 10, 10


def bandwidth(device: GpuDevice, nbytes: int = 2 << 30) -> float:
    """Bytes a second, at best, for a kernel that only reads. The buffer is far larger than any cache."""
    driver = device.library.driver
    groups = min(nbytes, driver.largest_allocation, device.memory().free // 2) // _GROUP_BYTES
    with driver.session():
        data, out = driver.allocate(groups * _GROUP_BYTES), driver.allocate(4)
        plan = device.library.plan([Call("transfer.read_through").in_groups(groups, data=data, out=out)] * _READS)
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        with driver.session():
            plan()
        seconds.append(time.perf_counter() - started)
    return _READS * groups * _GROUP_BYTES / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", help="the first is measured (default: the first GPU)")
    parser.add_argument("--model", help="a dense model, in place of one with random weights")
    parser.add_argument("--tests", default="-p 512 -n 128", help="llama-bench's flags")
    args = parser.parse_args()
    device = named_device(args.devices.split(",")[0]) if args.devices else next(iter(default_devices()), None)
    if not isinstance(device, GpuDevice):
        raise SystemExit("there is no GPU; llama-bench --list-devices says why")
    path = args.model or random_model("llama", "Q4_K_M", SHAPE)
    tensors = GgufFile(path).tensors
    looked_up = "token_embd.weight" if "output.weight" in tensors else None  # a token reads only a row of it
    read, limit = sum(tensor.nbytes for name, tensor in tensors.items() if name != looked_up), bandwidth(device)
    print(f"{device}: reads {limit / 1e9:.1f} GB/s; a token reads {read / 1e9:.2f} GB of weights")
    flags = ("-m", path, "-dev", device.name, "-ngl", 99, "-o", "json", *args.tests.split())
    for result in json.loads(files.run("llama-bench", *flags).stdout):
        speed = result["avg_ts"]
        if result["n_gen"]:
            print(f"tg{result['n_gen']}: {speed:.1f} tokens/s, {speed * read / limit:.0%} of that bandwidth")
        else:
            print(f"pp{result['n_prompt']}: {speed:.1f} tokens/s")


if __name__ == "__main__":
    main()
