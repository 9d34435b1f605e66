"""Makes random programs: each op in several spellings, with views, copies, writes and casts around it and inside it."""

import random
from dataclasses import dataclass

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES, torch.float64)
SHAPE = B, S, D = 2, 4, 8  # of every activation. Queries have one head.
EXTREMES = (0.0, 1e-30, 300.0, -300.0, 6e4, -6e4, float("inf"), float("-inf"), float("nan"))


@dataclass
class Program:
    source: str  # defines `program`, with `torch`, `F` and `math` in scope
    makers: list  # for each argument, a tensor, or a function of the earlier arguments that gives a view of one

    def arguments(self, floats=None):
        """Fresh ones, since the program may write to them."""
        made = []
        for x in self.makers:
            made.append(x(made) if callable(x) else x.to((x.is_floating_point() and floats) or x.dtype, copy=True))
        return made


class Writer:
    def __init__(self, seed):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.has_channels = seed % 13 == 0  # no draw, so the seeds that tests name keep their programs
        self.dtype = self.pick(*FLOATS, torch.float32, *HALVES)
        self.is_extreme = self.chance(0.25)
        self.noise = self.pick(0.0, 0.05, 0.15, 0.3)  # how often a value inside a pattern is meddled with
        self.lines, self.makers, self.activations, self.seen = [], [], [], []

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, share):
        return self.random.random() < share

    def program(self):
        for _ in range(self.random.randint(1, 2)):
            self.activations.append(self.argument(SHAPE, dtype=self.dtype))
        if self.chance(0.15):
            self.makers.append(self.pick(lambda made: made[0], lambda made: made[0][:1].expand(SHAPE)))
            self.activations.append(f"a{len(self.makers) - 1}")
        patterns = [self.rms_norm, self.modulated_norm, self.rope, self.attention, self.attention, self.mlp]
        patterns += [self.swiglu, self.gated_residual, self.recurrence, self.writes, self.writes]
        patterns += [self.channel_rms_norm] * (30 * self.has_channels)
        for _ in range(self.pick(1, 1, 2)):
            result = self.pick(*patterns)()
            self.activations.append(self.let(f"{result}.to({self.dtype})" if self.chance(0.5) else result))
        returned = [self.activations[-1], *(name for name in self.seen if self.chance(self.noise / 3))]
        arguments = ", ".join(f"a{i}" for i in range(len(self.makers)))
        body = "".join(f"    {line}\n" for line in [*self.lines, f"return {', '.join(returned)},"])
        return Program(f"def program({arguments}):\n{body}", self.makers)

    # Values.

    def argument(self, shape, scale=1.0, dtype=None):
        """Without a dtype, it usually has the program's."""
        if dtype is None:
            dtype = self.pick(*FLOATS, torch.bool, torch.int8, torch.int64) if self.chance(0.15) else self.dtype
        x = torch.randn(shape, generator=self.generator) * scale
        if self.is_extreme and dtype.is_floating_point and self.chance(0.4):
            x.view(-1)[self.random.randrange(x.numel())] = self.pick(*EXTREMES)
        self.makers.append(x > 0 if dtype == torch.bool else (x if dtype.is_floating_point else x * 3).to(dtype))
        return f"a{len(self.makers) - 1}"

    def let(self, expression):
        """Names a value, and now and then meddles with it or with an earlier one."""
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {expression}")
        self.seen.append(name)
        if self.chance(self.noise / 2):
            self.write_to(self.pick(*self.seen, *self.activations))
        return self.let(self.disguise(name)) if self.chance(self.noise) else name

    def disguise(self, x):
        cast = self.pick(*FLOATS, *FLOATS, torch.int32, torch.bool, torch.float8_e4m3fn)
        views = [f"{x}.clone()", f"{x}.contiguous()", f"{x}[...]", f"{x}.detach()", f"{x}.mT.contiguous().mT"]
        return self.pick(*views, f"{x}.float()", f"{x}.float()", f"{x}.to({cast}).to({x}.dtype)", f"{x}.to({cast})")

    def write_to(self, x):
        part = self.pick(x, x, f"{x}[0]", f"{x}[..., :1]", f"{x}[..., ::2]", f"{x}.mT")
        self.lines.append(self.pick(f"{part}.mul_(2)", f"{part}.add_(1)", f"{part}.zero_()", f"{part}.clamp_(max=1)"))

    def activation(self):
        x = self.pick(*self.activations, self.activations[-1])
        return self.let(f"{x}.float()") if self.chance(0.3) else self.let(x)

    def combine(self, a, sign, b):
        method = {"+": "add", "*": "mul", "-": "sub"}[sign]
        spellings = [f"{a} {sign} {b}"] * 3 + [f"{a}.clone().{method}_({b})"] + [f"{b} {sign} {a}"] * (sign != "-")
        return self.let(f"{a}.{method}_({b})" if self.chance(self.noise) else self.pick(*spellings))

    def widened(self, x):
        return self.let(f"{x}.float()") if self.chance(0.3) else x

    # Patterns. Each returns a value of SHAPE.

    def writes(self):
        x = self.activation()
        y = self.let(self.pick(f"{x}.clone()", f"{x} * 2", f"torch.zeros_like({x})", f"{x}.mT.clone().mT"))
        view = self.let(self.pick(f"{y}[:, 0]", f"{y}.mT", f"{y}[...]"))
        for _ in range(self.random.randint(1, 3)):
            first, second = self.pick((":4", "4:"), ("::2", "1::2"), (":2", "2:4"), (":4", "2:6"))
            source = self.pick(x, x, y)
            halves = f"{y}[..., {first}] = {source}[..., {second}] * 2; {y}[..., {second}] = {source}[..., {first}] + 1"
            others = [f"{y}[:, 0] = 0", f"{y} *= 2", f"{y} += {x}", f"{view}.neg_()", f"{y}.addcmul_({x}, {x}[:, :1])"]
            self.lines.append(self.pick(halves, halves, *others, f"{y}.masked_fill_({x} > 0, 3)"))
        return y

    def rms_norm(self):
        x, eps = self.activation(), self.pick(1e-6, 0.1)
        if self.chance(0.3):
            return self.let(f"F.rms_norm({x}, ({D},), {self.pick('None', self.argument((D,)))}, {eps})")
        square = self.let(self.pick(f"{x}.pow(2)", f"{x} * {x}", f"{x}.float().square()"))
        mean = self.let(self.pick(f"{square}.mean(-1, keepdim=True)", f"{square}.sum(-1, keepdim=True) / {D}"))
        normed = self.combine(x, "*", self.let(f"torch.rsqrt({self.combine(mean, '+', eps)})"))
        normed = self.let(f"{normed}.to({self.dtype})") if self.chance(0.5) else normed
        return self.combine(normed, "*", self.widened(self.argument((D,)))) if self.chance(0.7) else normed

    def channel_rms_norm(self):
        x, eps = self.activation(), self.pick(1e-12, 0.1)
        length = f"torch.linalg.vector_norm({x}, 2, 1, True).clamp_min({eps})"
        y = self.let(self.pick(f"F.normalize({x}, dim=1, eps={eps})", f"{x} / {length}"))
        y = self.let(f"{y}.to({self.dtype})") if self.chance(0.3) else y
        y = self.combine(self.combine(y, "*", S**0.5) if self.chance(0.7) else y, "*", self.argument((S, 1)))
        y = self.combine(y, "+", self.argument(self.pick((S, 1), (1, S, 1)))) if self.chance(0.5) else y
        return self.let(f"F.silu({y})") if self.chance(0.5) else y

    def modulated_norm(self):
        normed = self.rms_norm() if self.chance(0.3) else self.let(f"F.layer_norm({self.activation()}, ({D},))")
        scale, shift = (self.widened(self.argument(self.pick((B, 1, D), SHAPE, (D,)))) for _ in range(2))
        return self.combine(self.combine(normed, "*", self.let(f"1 + {scale}")), "+", shift)

    def rope(self):
        x, style = self.activation(), self.pick("turned", "pairs", "complex", "matrices")
        if style == "turned":
            turned = self.let(f"torch.cat([-{x}[..., 4:], {x}[..., :4]], -1)")
            cos, sin = (self.widened(self.argument((S, D))) for _ in range(2))
            return self.combine(self.combine(x, "*", cos), "+", self.combine(turned, "*", sin))
        if style == "matrices":
            pairs, table = self.let(f"{x}.reshape({B}, {S}, -1, 1, 2)"), self.argument((S, D // 2, 2, 2))
            first = self.let(f"{table}[..., 0] * {pairs}[..., 0]")
            return self.let(f"{first}.addcmul_({table}[..., 1], {pairs}[..., 1]).reshape({SHAPE})")
        cos, sin = (self.widened(self.argument((S, D // 2))) for _ in range(2))
        if style == "complex":
            numbers = self.let(f"torch.view_as_complex({x}.float().reshape({B}, {S}, -1, 2))")
            return self.let(f"torch.view_as_real({numbers} * torch.complex({cos}.float(), {sin}.float())).flatten(2)")
        a, b = self.let(f"{x}[..., ::2]"), self.let(f"{x}[..., 1::2]")
        first = self.combine(self.combine(a, "*", cos), "-", self.combine(b, "*", sin))
        second = self.combine(self.combine(b, "*", cos), "+", self.combine(a, "*", sin))
        return self.let(f"torch.stack([{first}, {second}], -1).flatten(-2)")

    def attention(self):
        q, k, v = self.activation(), self.widened(self.argument(SHAPE)), self.argument(SHAPE, dtype=self.dtype)
        keep = self.argument(self.pick((B, 1, S), (S, S), (B, S, S)), dtype=torch.bool)
        if self.chance(0.2):
            mask = self.pick("None", f"{keep}.unsqueeze(-3)", self.argument((S, S), dtype=self.dtype))
            return self.let(f"F.scaled_dot_product_attention({q}[:, None], {k}[:, None], {v}[:, None], {mask})[:, 0]")
        q = self.combine(q, "*", 0.35) if self.chance(0.3) else q
        scores = self.widened(self.let(f"{q}.to({k}.dtype) @ {k}.mT"))
        scores = self.combine(scores, "*", 0.35) if self.chance(0.5) else scores
        for _ in range(self.pick(0, 0, 1, 2)):
            bias = self.argument(self.pick((S, S), (S,)), self.pick(1, 100))
            scores = self.widened(self.combine(scores, "+", self.let(f"{bias} * 0.3") if self.chance(0.2) else bias))
        if self.chance(0.6):
            fill = self.pick("-math.inf", "-1e9", f"torch.finfo({scores}.dtype).min")
            scores = self.let(
                self.pick(f"{scores}.masked_fill(~{keep}, {fill})", f"torch.where({keep}, {scores}, {fill})")
            )
        return self.let(f"{self.let(f'{scores}.softmax(-1)')}.to({v}.dtype) @ {v}")

    def curve(self, x):
        inner = f"math.sqrt(2 / math.pi) * ({x} + 0.044715 * {x} ** 3)"
        gelu = self.pick(f"F.gelu({x}, approximate='tanh')", f"0.5 * {x} * (1 + torch.tanh({inner}))")
        y = self.let(self.pick(gelu, gelu, f"F.silu({x})", f"{x} * {x}.sigmoid()", f"F.gelu({x})"))
        cap, window = f"2e4 * torch.tanh({y} / 2e4)", f"{y} * (1 - torch.exp(-({x} - 300) ** 2))"
        return self.let(self.pick(cap, window, f"({y} * {y}) ** 0.5")) if self.chance(0.2) else y

    def mlp(self):
        up, down = (self.argument(shape, 0.3, self.dtype) for shape in [(2 * D, D), (D, 2 * D)])
        x = self.let(f"{self.activation()}.to({self.dtype})")
        hidden = self.let(f"F.linear({x}, {up})")
        hidden = self.widened(self.combine(hidden, "+", self.argument((2 * D,))) if self.chance(0.5) else hidden)
        return self.let(f"F.linear({self.curve(hidden)}.to({self.dtype}), {down})")

    def swiglu(self):
        return self.combine(self.curve(self.activation()), "*", self.widened(self.argument(SHAPE)))

    def gated_residual(self):
        gate, y = self.widened(self.argument((B, 1, D))), self.widened(self.argument(SHAPE))
        return self.combine(self.activation(), "+", self.combine(gate, "*", y))

    def recurrence(self):
        q, (k, v, g) = self.activation(), (self.argument(SHAPE, dtype=self.dtype) for _ in range(3))
        wide, decay = self.pick("", ".float()"), self.pick("", ".exp()")
        self.lines += [
            f"state, outputs = torch.zeros({B}, {D}, {D}, dtype={k}{wide}.dtype), []",
            f"for t in range({S}):",
            f"    state = {g}[:, t, :, None]{wide}{decay} * state + {k}[:, t, :, None]{wide} * {v}[:, t, None]{wide}",
            f"    outputs.append(({q}[:, t, :, None].to(state.dtype) * state).sum(1))",
        ]
        return self.let("torch.stack(outputs, 1)")
