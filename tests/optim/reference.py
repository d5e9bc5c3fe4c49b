"""Every optimizer's rule in plain float64 torch. Nothing here comes from the package.

A rule takes rows `w` and gradients `g` of shape [rows, dim], their states `s` and the step `t`. It
assigns to `s` and returns the new rows. A per-row state has shape [rows, 1].
"""

import torch


def mean(x):
    return x.mean(1, keepdim=True)


def norm(x):
    return x.norm(dim=1, keepdim=True)


def ratio(top, bottom):
    """Zero where FBGEMM would divide by a zero norm."""
    return torch.where(bottom > 0, top / bottom, 0)


def sgd(w, g, s, t, *, lr):
    return w - lr * g


def lars(w, g, s, t, *, lr, momentum, eta, weight_decay):
    rate = lr * eta * ratio(norm(w), norm(g) + weight_decay * norm(w))
    s["momentum"] = momentum * s["momentum"] + rate * (g + weight_decay * w)
    return w - s["momentum"]


def adagrad(w, g, s, t, *, lr, eps):
    s["sum"] = s["sum"] + g**2
    return w - lr * g / (s["sum"].sqrt() + eps)


def _adam_direction(w, g, s, t, square, *, beta1, beta2, eps, weight_decay):
    s["exp_avg"] = beta1 * s["exp_avg"] + (1 - beta1) * g
    s["exp_avg_sq"] = beta2 * s["exp_avg_sq"] + (1 - beta2) * square
    first, second = s["exp_avg"] / (1 - beta1**t), s["exp_avg_sq"] / (1 - beta2**t)
    return first / (second.sqrt() + eps) + weight_decay * w


def adam(w, g, s, t, *, lr, rowwise_bias_correction=False, **rest):
    if rowwise_bias_correction:
        t = s["row_counter"] = s["row_counter"] + 1
    return w - lr * _adam_direction(w, g, s, t, g**2, **rest)


def partial_rowwise_adam(w, g, s, t, *, lr, **rest):
    return w - lr * _adam_direction(w, g, s, t, mean(g**2), **rest)


def lamb(w, g, s, t, *, lr, **rest):
    u = _adam_direction(w, g, s, t, g**2, **rest)
    return w - lr * ratio(norm(w), norm(u)) * u


def partial_rowwise_lamb(w, g, s, t, *, lr, **rest):
    u = _adam_direction(w, g, s, t, mean(g**2), **rest)
    return w - lr * ratio(norm(w), norm(u)) * u


def adadelta(w, g, s, t, *, lr, rho, eps, weight_decay):
    g = g + weight_decay * w
    s["square_avg"] = torch.lerp(g**2, s["square_avg"], rho)
    delta = g * ((s["acc_delta"] + eps) / (s["square_avg"] + eps)).sqrt()
    s["acc_delta"] = torch.lerp(delta**2, s["acc_delta"], rho)
    return w - lr * delta


def rmsprop(w, g, s, t, *, lr, alpha, eps, weight_decay, momentum, centered, reduce=lambda x: x):
    g = g + weight_decay * w
    variance = s["square_avg"] = torch.lerp(reduce(g**2), s["square_avg"], alpha)
    if centered:
        s["grad_avg"] = torch.lerp(g, s["grad_avg"], alpha)
        variance = variance - reduce(s["grad_avg"] ** 2)
    u = g / (variance.sqrt() + eps)
    if momentum:
        u = s["momentum_buffer"] = momentum * s["momentum_buffer"] + u
    return w - lr * u


def rowwise_rmsprop(w, g, s, t, **arguments):
    return rmsprop(w, g, s, t, reduce=mean, **arguments)


def ftrl(w, g, s, t, *, lr, lr_power, l1, l2, beta, initial_accumulator_value):
    """By way of the paper's z. test_ftrl.py has the form that stores z."""
    s["sum"] = s["sum"] + g**2
    inverse_rate = (beta + (initial_accumulator_value + s["sum"]) ** -lr_power) / lr
    z = s["residual"] + g - inverse_rate * w
    w = torch.where(z.abs() <= l1, 0, (z.sign() * l1 - z) / (inverse_rate + l2))
    s["residual"] = z + inverse_rate * w
    return w


def _limited(w, max_norm):
    return torch.where(norm(w) > max_norm, w * max_norm / norm(w), w) if max_norm else w


def rowwise_adagrad(w, g, s, t, *, lr, eps, weight_decay=0, decay=None, max_norm=None):
    s["sum"] = s["sum"] + mean((g + weight_decay * w if decay == "l2" else g) ** 2)
    kappa = lr / (s["sum"].sqrt() + eps)
    rho = {None: 1, "l2": 1 - kappa * weight_decay, "decoupled": 1 - lr * weight_decay}[decay]
    return _limited(rho * w - kappa * g, max_norm)


def missed_decay(s, t, *, lr, weight_decay, start_step, lower_bound, **_):
    """The factor that global decay puts on a row for the steps that it missed."""
    q = s["prev_iter"]
    if t < start_step or weight_decay == 0:
        return torch.ones_like(q)
    gamma = ((1 - lr * weight_decay) ** (t - q - 1).clamp(min=0)).clamp(min=lower_bound)
    return torch.where(q == 0, 1, gamma)


def global_decay(w, g, s, t, *, eps, max_norm=None, **h):
    s["sum"] = s["sum"] + mean(g**2)
    rho = (1 - h["lr"] * h["weight_decay"]) * missed_decay(s, t, **h)
    if t >= h["start_step"] and h["weight_decay"] > 0:
        s["prev_iter"] = torch.full_like(s["prev_iter"], t)
    return _limited(rho * w - h["lr"] / (s["sum"].sqrt() + eps) * g, max_norm)


def rowwise_rmsprop_ar(w, g, s, t, *, lr, eps, ema_beta, ar_alpha, min_shrinkage):
    s["square_avg"] = ema_beta * s["square_avg"] + (1 - ema_beta) * mean(g**2)
    gap = torch.where(s["prev_iter"] == 0, 1, t - s["prev_iter"])
    s["prev_iter"] = torch.full_like(s["prev_iter"], t)
    rho = (1 - (lr * ar_alpha * gap).clamp(0, 1)).clamp(min=min_shrinkage)
    return rho * w - lr * g / (s["square_avg"].sqrt() + eps)


def rowwise_weighted_adagrad(w, g, s, t, *, lr, eps, weight_decay):
    omega = (t + 1) ** 0.5
    s["sum"] = s["sum"] + omega * mean((g + weight_decay * w) ** 2)
    kappa = lr * omega / (s["sum"] ** (1 / 3) + eps)
    return (1 - kappa * weight_decay) * w - kappa * g


def _count(s, t, halflife):
    gap = torch.where(s["prev_iter"] == 0, 1, t - s["prev_iter"])
    kept = 2 ** (-gap / halflife) if halflife > 0 else float(halflife < 0)
    s["row_counter"] = 1 + s["row_counter"] * kept
    s["prev_iter"] = torch.full_like(gap, t)
    return gap, s["row_counter"]


def counter(
    w,
    g,
    s,
    t,
    *,
    max_counter,
    lr,
    eps,
    weight_decay=0,
    decay=None,
    halflife=-1,
    adjustment_iter=-1,
    adjustment_ub=1,
    lr_mode="equal",
    threshold=0,
    is_ratio=False,
):
    gap, n = _count(s, t, halflife)
    s["sum"] = s["sum"] + mean((g + weight_decay * w if decay == "l2" else g) ** 2)
    root = s["sum"].sqrt() + eps
    kappa = lr / root
    if 0 < adjustment_iter >= t:
        return w - kappa * g

    adjusted = {
        "equal": kappa,
        "increase": kappa * ((max_counter / (n + 1)) ** adjustment_ub).clamp(1, 10),
        "decrease": kappa * (((n + 1) / max_counter) ** adjustment_ub).clamp(0.1, 1),
        "sgd": lr / ((adjustment_ub * n).sqrt() + eps),
    }[lr_mode]
    theta = threshold * max_counter // 1 if is_ratio else threshold
    alpha, rho = torch.where(n > theta, adjusted, kappa), 1
    if decay in ("l2", "decoupled"):
        share = halflife / n if halflife > 0 else torch.ones_like(n)
        rho = (1 - share * weight_decay * (kappa if decay == "l2" else lr)).clamp(min=0)
    elif decay == "adagradw":
        if halflife == -1:
            alpha = kappa * n.sqrt()
        elif halflife == -2:
            alpha = (lr * n).clamp(max=adjustment_ub) / root
        z = (1 - lr * weight_decay) ** (gap.clamp(max=t - adjustment_iter) - 1)
        alpha, rho = alpha * z, (1 - lr * weight_decay) * z
    return rho * w - alpha * g


def cowclip(w, g, s, t, *, lr, eps, coefficient, lower_bound, halflife, weight_decay=0, decay=None):
    _, n = _count(s, t, halflife)
    decayed = g + weight_decay * w if decay == "l2" else g
    s["sum"] = s["sum"] + mean(decayed**2)
    allowed = n * (coefficient * norm(w)).clamp(min=lower_bound)
    # fmin, as on CUDA: 0 / 0 leaves the step unclipped.
    alpha = lr / (s["sum"].sqrt() + eps) * torch.fmin(allowed / norm(decayed), torch.ones_like(n))
    rho = {None: 1, "l2": 1 - weight_decay * alpha, "decoupled": 1 - weight_decay * lr}[decay]
    return rho * w - alpha * g


def lion(w, g, s, t, *, lr, beta1, beta2, weight_decay):
    direction = torch.lerp(g, s["exp_avg"], beta1).sign()
    s["exp_avg"] = torch.lerp(g, s["exp_avg"], beta2)
    return (1 - lr * weight_decay) * w - lr * direction
