"""Sinusoid regression and 2D navigation in PyTorch, with all tasks of a step batched by `vmap`.

The `baseline` variant is MAML with a Python loop over tasks.
"""

import json
import math
import types
from concurrent.futures import ThreadPoolExecutor

import torch
from pytorch_rules import modgrad_update, part, pid_update
from torch.nn.utils import vector_to_parameters


def perceptron(params, x):
    for number in (1, 2, 3):
        x = (x.relu() if number > 1 else x) @ params[f"layer{number}/kernel"] + params[f"layer{number}/bias"]
    return x


class _Learner:
    def __init__(self, weights, config, variant, device="cpu"):
        # Plain objects, which torch.compile can read.
        self.config = json.loads(config.to_json(), object_hook=lambda keys: types.SimpleNamespace(**keys))
        self.variant = variant
        self.rule = "sgd" if variant == "baseline" else config.rule.name
        kept = {name: array for name, array in weights.items() if self.rule != "sgd" or "rule/" not in name}
        self.weights = {name: torch.tensor(x, device=device).requires_grad_() for name, x in kept.items()}
        self.like = next(iter(self.weights.values())).detach()

    def compiled(self, function):
        mode = "reduce-overhead" if self.like.is_cuda else None
        return torch.compile(function, mode=mode, dynamic=False) if self.variant == "compile" else function

    def over_tasks(self, function):
        """`function(weights, *task)` for tasks stacked on the first axis."""
        if self.variant == "baseline":
            return lambda weights, *tasks: torch.utils._pytree.tree_map(
                lambda *values: torch.stack(values),
                *(function(weights, *t) for t in zip(*tasks, strict=True)),
            )
        return self.compiled(lambda weights, *tasks: torch.vmap(lambda *t: function(weights, *t))(*tasks))

    def adapt(self, weights, loss, trial_loss=None):
        params, rule, settings = part(weights, "backbone/"), part(weights, "rule/"), self.config.rule
        memory = {name: (torch.zeros_like(p),) * 3 for name, p in params.items()}
        for step in range(settings.steps):
            grads, value = torch.func.grad_and_value(loss)(params)
            if self.rule == "sgd":
                params = {name: p - settings.learning_rate * grads[name] for name, p in params.items()}
            elif self.rule == "lapid":
                read = value if "loss" in settings.inputs else None
                params, memory = pid_update(
                    rule, rule["log_base"][step].exp(), min(step, 1), params, grads, memory, read
                )
            else:
                trial = (trial_loss, torch.func.grad(trial_loss)(params)) if trial_loss else (loss, grads)
                params = modgrad_update(
                    rule, settings.learning_rate, params, grads, *trial, settings.context_limit
                )
        return params


class Sinusoid(_Learner):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.losses = self.over_tasks(self.loss)
        self.optimizer = torch.optim.Adam(self.weights.values(), 1e-3, fused=True)

    def loss(self, weights, x, y):
        shots = self.config.episode.shots
        adapted = self.adapt(weights, lambda p: (perceptron(p, x[:shots]) - y[:shots]).square().mean())
        return (perceptron(adapted, x[shots:]) - y[shots:]).square().mean()

    def train_step(self, unused):
        tasks, points = self.config.train.meta_batch, self.config.episode.shots + self.config.episode.queries
        amplitude, phase = self.like.new_empty(2, tasks, 1, 1).uniform_()
        x = self.like.new_empty(tasks, points, 1).uniform_(-5, 5)
        loss = self.losses(self.weights, x, (0.1 + 4.9 * amplitude) * torch.sin(x - math.pi * phase)).mean()
        self.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 10.0)
        self.optimizer.step()
        return loss.item()


def _log_density(mean, log_std, actions):
    return -(((actions - mean) * torch.exp(-log_std)).square() / 2 + log_std).sum(-1)


def _mean(values, rollouts):
    return (values * rollouts[..., 7]).sum() / rollouts[..., 7].sum()


def surrogate(mean, log_std, rollouts):
    """The last axis of `rollouts`: observation (2), action (2), log density, advantage, reward, alive."""
    ratio = torch.exp(_log_density(mean, log_std, rollouts[..., 2:4]) - rollouts[..., 4])
    return -_mean(ratio * rollouts[..., 5], rollouts)


def _move(params, position, alive, goal, noise):
    mean, log_std = perceptron(params, position), params["log_std"]
    action = mean + log_std.exp() * noise
    moved = position + 0.1 * action.clamp(-1, 1)
    reward, density = -(moved - goal).norm(dim=-1) * alive, _log_density(mean, log_std, action)
    record = torch.cat([position, action, torch.stack([density, alive, reward, alive], -1)], -1)
    return moved, alive * ((moved - goal).abs().amax(-1) >= 0.01), record


def _with_advantages(rollouts):
    time = torch.arange(100).to(rollouts)
    returns = (0.99 ** (time - time[:, None])).triu() @ rollouts[..., 6]
    powers = (time[:, None, None] / 100) ** time[:4]
    state = rollouts[..., :2]
    features = torch.cat([state, state**2, powers.expand(-1, state.shape[1], -1)], -1) * rollouts[..., 7:]
    flat = features.flatten(0, 1)
    gram = flat.T @ flat
    fit = torch.linalg.solve(gram + torch.diag(1e-5 + 1e-6 * gram.diagonal()), returns.flatten() @ flat)
    centred = (residual := returns - features @ fit) - _mean(residual, rollouts)
    advantages = centred * torch.rsqrt(_mean(centred**2, rollouts) + 1e-12)
    return torch.cat([rollouts[..., :5], advantages[..., None], rollouts[..., 6:]], -1)


def _flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def _conjugate_gradient(product, target):
    solution, residual, direction = torch.zeros_like(target), target, target
    for _ in range(10):
        image, size = product(direction), residual @ residual
        rate = size / (direction @ image)
        solution, residual = solution + rate * direction, residual - rate * image
        direction = residual + residual @ residual / size * direction
    return solution


class Navigation(_Learner):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.move = self.compiled(torch.vmap(_move))
        self.policies, self.distributions = self.over_tasks(self.policy), self.over_tasks(self.distribution)
        # Fisher products differentiate twice, which a compiled function cannot.
        self.differentiable = torch.compiler.set_stance("force_eager")(self.distributions)
        self.map, self.at_once = map, self.config.train.meta_batch
        if self.variant == "threads":  # A task a core, so that its activations stay in the cache.
            pool = ThreadPoolExecutor(torch.get_num_threads(), initializer=lambda: torch.set_num_threads(1))
            self.map, self.at_once = pool.map, 1

    def roll_out(self, params, goals, count):
        position, alive, records = (
            goals.new_zeros(len(goals), count, 2),
            goals.new_ones(len(goals), count),
            [],
        )
        for noise in goals.new_empty(100, *position.shape).normal_():
            # Copied, since a CUDA graph overwrites its outputs on the next call.
            position, alive, record = map(torch.clone, self.move(params, position, alive, goals, noise))
            records.append(record)
        return torch.vmap(_with_advantages)(torch.stack(records, 1))

    def policy(self, weights, inner):
        """`inner` has a batch of rollouts, or for ModGrad two."""

        def loss(params, rollouts=inner[-1]):
            value = surrogate(perceptron(params, rollouts[..., :2]), params["log_std"], rollouts)
            return value - inner[..., 6].sum(1).mean()

        return self.adapt(weights, loss, lambda params: loss(params, inner[0]))

    def distribution(self, weights, inner, final):
        params = self.policy(weights, inner)
        return perceptron(params, final[..., :2]), params["log_std"]

    def local_model(self, inner, final):
        """For some tasks: the summed surrogate, its gradient, the Fisher product, and the trial of new weights."""
        leaves = list(self.weights.values())
        mean, log_std = old = self.differentiable(self.weights, inner, final)
        loss = torch.vmap(surrogate)(mean, log_std, final).sum()
        gradient = _flat(torch.autograd.grad(loss, leaves, retain_graph=True))
        # The transpose of a transpose pushes a vector forward through the graph that is kept anyway.
        blank = [torch.zeros_like(x, requires_grad=True) for x in old]
        pulled = _flat(torch.autograd.grad(old, leaves, blank, create_graph=True))
        share, old_log_std = (
            final[..., 7:] / final[..., 7:].sum((1, 2), keepdim=True),
            log_std.detach()[:, None, None],
        )
        precision = share * torch.exp(-2 * old_log_std)

        def fisher(vector):
            mean_change, std_change = torch.autograd.grad(pulled, blank, vector, retain_graph=True)
            return _flat(
                torch.autograd.grad(old, leaves, [precision * mean_change, 2 * std_change], retain_graph=True)
            )

        @torch.no_grad()
        def trial():
            new = self.distributions(self.weights, inner, final)
            new_log_std = new[1][:, None, None]
            spread = ((2 * old_log_std).exp() + (mean - new[0]) ** 2) * torch.exp(-2 * new_log_std)
            divergence = (share * (new_log_std - old_log_std + (spread - 1) / 2)).sum()
            return torch.stack([torch.vmap(surrogate)(*new, final).sum() - loss, divergence])

        return types.SimpleNamespace(gradient=gradient, fisher=fisher, trial=trial)

    def train_step(self, unused):
        tasks, count, limit = (
            self.config.train.meta_batch,
            self.config.episode.shots,
            self.config.train.max_kl,
        )
        batches, leaves = 2 if self.rule == "modgrad" else 1, list(self.weights.values())
        goals = self.like.new_empty(tasks, 2).uniform_(-0.5, 0.5)
        with torch.no_grad():
            start = {
                n: p.expand(tasks, *p.shape).contiguous() for n, p in part(self.weights, "backbone/").items()
            }
            inner = torch.stack([self.roll_out(start, goals, count // batches) for _ in range(batches)], 1)
            final = self.roll_out(self.policies(self.weights, inner), goals, count)
        models = list(self.map(self.local_model, inner.split(self.at_once), final.split(self.at_once)))

        def mean(function):
            return sum(self.map(function, models)) / tasks

        gradient = mean(lambda model: model.gradient)
        direction = _conjugate_gradient(lambda v: mean(lambda model: model.fisher(v)) + 1e-5 * v, gradient)
        with torch.no_grad():
            before, step = _flat(leaves), -direction * torch.sqrt(2 * limit / (direction @ gradient))
            for shrink in [*(0.8**tries for tries in range(15)), 0]:
                vector_to_parameters(before + shrink * step, leaves)
                change, divergence = mean(lambda model: model.trial())
                if change < 0 and divergence <= limit:
                    break
        return final[..., 6].sum(1).mean().item()
