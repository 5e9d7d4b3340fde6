"""Truncated emphatic TD (Zhang and Whiteson 2022): a short trace beats none and a full one, on Baird's task."""

from claims import claim, main

from canter import linear


def reproduce(seed):
    task, plan = linear.tasks.baird(target=0.1), {"steps": 100_000, "seed": seed, "window": [0, 2, 4, None]}
    prediction = linear.run(linear.EmphaticTD, task, **plan)
    none, _, four, full = prediction.table.error
    claim("Prediction, window 0", none, above=1e4)
    claim("Prediction, window 4", four, below=0.02)
    claim("Prediction, full trace", full, above=four)

    control = linear.run(linear.EmphaticSarsa, task, **plan)
    none, two, _, full = control.table.error
    claim("Control, window 0", none, above=1e4)
    claim("Control, window 2", two, below=0.5)
    claim("Control, full trace", full, above=1e4)
    return linear.plot({"Prediction": prediction, "Control": control})


if __name__ == "__main__":
    main(reproduce)
