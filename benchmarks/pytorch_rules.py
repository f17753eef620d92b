"""Inner rules in PyTorch, sharing no code with lapid_jax. They take its learned arrays by name."""

import torch

DECAY, FLOOR = 0.9, 1e-10


def part(weights, prefix):
    return {name.removeprefix(prefix): weights[name] for name in sorted(weights) if name.startswith(prefix)}


def pid_update(rule, base, later, params, grads, memory, loss=None):
    """One LA-PID step. `later` is 0 on the first step and 1 after it. With `loss`, it has navigation's inputs."""
    rows = []
    for name, weight in params.items():
        grad, previous = grads[name], memory[name][2]
        power, previous_power = (grad * grad).mean(), (previous * previous).mean()
        rows.append(
            torch.stack(
                [
                    weight.mean(),
                    weight.var(correction=0),
                    grad.mean(),
                    power,
                    previous_power,
                    (grad * previous).mean(),
                ]
            )
        )
    mean, variance, grad_mean, power, previous_power, overlap = torch.stack(rows, 1)
    cosine = overlap * torch.rsqrt(power + FLOOR) * torch.rsqrt(previous_power + FLOOR)
    seen = torch.cat(
        [mean, 0.1 * torch.log(variance + FLOOR), grad_mean, 0.1 * torch.log(power + FLOOR), cosine]
    )
    if loss is not None:
        seen = torch.cat([0.1 * torch.log(power + FLOOR), torch.asinh(loss).expand(len(params))])
    hidden = torch.relu(seen @ rule["generator/hidden_kernel"] + rule["generator/hidden_bias"])
    gains = (
        base
        * 2
        * torch.sigmoid(hidden @ rule["generator/output_kernel"] + rule["generator/output_bias"]).view(3, -1)
    )
    updated, remembered = {}, {}
    for (name, weight), (kp, ki, kd) in zip(params.items(), gains.T, strict=True):
        grad, (momentum, derivative, previous) = grads[name], memory[name]
        integral = DECAY * momentum
        derivative = torch.lerp(derivative, later * (grad - previous), 1 - DECAY)
        updated[name] = weight - (kp * grad + ki * integral + kd * derivative)
        remembered[name] = integral + grad, derivative, grad
    return updated, remembered


def _modulator(rule, name, context, like):
    outputs = []
    for side in range(min(like.ndim, 2)):
        sister = part(rule, f"{name}/{side}/")
        hidden = torch.relu(context @ sister["hidden_kernel"] + sister["hidden_bias"])
        outputs.append(torch.tensordot(hidden, sister["output_kernel"], 1) + sister["output_bias"])
    columns = torch.softmax(sum(output[:, 0] for output in outputs), 0)[:, None] * outputs[0][:, 1:]
    if like.ndim == 1:
        return torch.relu(columns.sum(0))
    matrix = torch.relu(outputs[1][:, 1:].T @ columns)
    return matrix.view(*like.shape[2:], *like.shape[1::-1]).permute(3, 2, 0, 1) if like.ndim == 4 else matrix


def modgrad_update(rule, rate, params, grads, trial_loss, trial_grads, limit=0.0):
    """One ModGrad step, whose context comes from a trial step along `trial_grads`."""

    def stepped(context, along):
        return {n: p - rate * _modulator(rule, n, context, p) * along[n] for n, p in params.items()}

    zero = next(iter(params.values())).new_zeros(300)
    context = -torch.func.grad(lambda c: trial_loss(stepped(c, trial_grads)))(zero)
    if limit:
        context = context * torch.rsqrt(1 + context.square().sum() / limit**2)
    return stepped(context, grads)
