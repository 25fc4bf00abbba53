import torch


def sure_first(x, sure=0.9):
    while not x.is_finished:
        p = yield x.predict()
        chosen = (p.confidence >= sure) | (p.confidence == p.confidence.max())
        x.write(p.positions[chosen], p.tokens[chosen])


def best_fork(x):
    x.insert(x.answer[0], 1)
    forks = [x.fork(), x.fork()]
    for fork in forks:
        at = fork.masks[torch.randint(len(fork.masks), (), generator=fork.rng)]
        p = yield fork.predict([at])
        fork.write(at, p.tokens[0])
    predictions = yield [fork.predict() for fork in forks]
    best = max(range(2), key=lambda i: float((predictions[i].logits - predictions[i].unguided).amax()))
    forks[best].write(predictions[best].positions, predictions[best].tokens)
    return forks[best]


def has_minus(text):
    return float("-" in text)


def characters(prompt, text):
    return len(text)
