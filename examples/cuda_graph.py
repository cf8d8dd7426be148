"""Replays a CUDA graph that makes its own input: every replay runs the model on the next batch.

python examples/cuda_graph.py
"""

import torch

import samefeed as sf

BATCH_SIZE, FEATURES, STEPS = 256, 512, 100


@torch.no_grad()
def main() -> None:
    source = sf.Random({"x": sf.Field((FEATURES,), "float32", sf.Normal(0, 1))})
    feed = sf.Feed(source, BATCH_SIZE, seed=7, device="cuda", to="torch")
    model = torch.nn.Sequential(
        torch.nn.Linear(FEATURES, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 10)
    ).cuda()

    # The graph keeps these addresses. torch wants one run on a side stream before a capture.
    inputs = feed[0]
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        model(inputs["x"])
    torch.cuda.current_stream().wait_stream(side)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        feed.capture(inputs)
        scores = model(inputs["x"])

    for _ in range(STEPS):
        graph.replay()  # the host sends nothing else: the step counter lives on the device

    last = feed[STEPS - 1]["x"]
    assert torch.equal(inputs["x"], last)
    torch.testing.assert_close(scores, model(last), rtol=1e-4, atol=1e-4)
    print(f"{STEPS} replays ended on step {STEPS - 1}, with the scores of an ordinary run")


if __name__ == "__main__":
    main()
