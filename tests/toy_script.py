"""A training script without torch, whose loss is a parabola in log2(lr) around 2^-8.

python toy_script.py WIDTH LR [NAME=VALUE ...]

Each start leaves a file in `journal`. At the rates in `at`, it shows the habit `does`.
"""

import json
import math
import os
import sys
import time

width, lr = int(sys.argv[1]), float(sys.argv[2])
options = dict(argument.split("=", 1) for argument in sys.argv[3:])
seed, journal = int(options.get("seed", 0)), options.get("journal")
is_chosen = "at" not in options or lr in map(float, options["at"].split(","))
habit = options.get("does") if is_chosen else None
name = f"{width} {lr} {seed}"

if journal:
    is_first = not any(entry.startswith(f"{name} ") for entry in os.listdir(journal))
    with open(f"{journal}/{name} {os.getpid()}", "w") as entry:
        json.dump({"arguments": sys.argv[1:], "variables": dict(os.environ)}, entry)
if "module" in options:
    __import__(options["module"])
if habit == "crash" or (habit == "crash-once" and is_first):
    print("step 0: val loss 5.0")
    sys.exit("out of memory")
if habit == "overwrite":
    with open("weights.pt", "w") as weights:
        weights.write("overwritten")

optimum = -8 - float(options.get("drift", 0)) * math.log2(width / 32)
final = 2 + 8 / width + 0.05 * (math.log2(lr) - optimum) ** 2 + 0.001 * seed
final += 0.01 * (math.log10(float(options.get("decay", 0.1))) + 1) ** 2
losses = {10 * step: final + (10 - step) / 10 for step in range(1, 11)}
if habit in ("nan", "nan-and-exit"):
    losses[100] = math.nan
for step, loss in losses.items():
    print(f"step {step}: train loss 1.0, val loss {loss:.6f}")
    if "file" in options:
        with open(options["file"], "a") as log:
            log.write(f"{step},{loss}\n" if step > 10 else f"step,val_loss\n{step},{loss}\n")
    if step == 50 and (habit == "wait" or (habit == "wait-once" and is_first)):
        deadline = time.time() + 60
        while not os.path.exists(f"{journal}/go") and time.time() < deadline:
            time.sleep(0.02)
sys.exit(habit == "nan-and-exit")
