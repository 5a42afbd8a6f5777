"""The sparse losses equal their dense, obvious versions."""

import pytest
import torch
from torch.nn import functional as F

from batchspool.consumer import distillation_loss, loss_divisor, losses, preference_loss
from batchspool.producers import ConfigError

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
]


def example(seed, k, size=50, sharpness=3, device="cpu"):
    """Return a student's logits, a teacher's, and the batch with the teacher's as they are stored."""
    torch.manual_seed(seed)
    ours, theirs = (sharpness * torch.randn(4, 16, size, device=device) for _ in range(2))
    y = torch.randint(size, (4, 16), device=device).masked_fill(
        torch.rand(4, 16, device=device) < 0.3, -100
    )
    kept, ids = theirs.log_softmax(-1).topk(k)
    scored = (y >= 0)[..., None]
    return (
        ours.requires_grad_(),
        theirs,
        {"y": y, "teacher_ids": ids * scored, "teacher_log_probs": kept.half() * scored},
    )


def dense(ours, theirs, y, temperature=1, hard_weight=0):
    a, b = ((own[y >= 0] / temperature).log_softmax(-1) for own in (ours, theirs))
    soft = F.kl_div(a, b, log_target=True, reduction="batchmean") * temperature**2
    return (1 - hard_weight) * soft + hard_weight * F.cross_entropy(ours[y >= 0], y[y >= 0])


def assert_same(found, wanted, logits, tolerance=1e-4):
    assert found.item() == pytest.approx(wanted.item(), rel=tolerance)
    ours, theirs = (torch.autograd.grad(loss, logits)[0] for loss in (found, wanted))
    assert (ours - theirs).norm() <= 10 * tolerance * theirs.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"temperature": 2.5}, {"temperature": 0.7, "hard_weight": 0.3}])
def test_whole_vocabulary_gives_dense_kl(monkeypatch, device, options):
    monkeypatch.setattr(losses, "CPU_LOGITS", 350)
    for seed in range(5):
        ours, theirs, batch = example(seed, 50, device=device)
        assert_same(
            distillation_loss(ours, batch, **options), dense(ours, theirs, batch["y"], **options), ours
        )


@pytest.mark.parametrize("k", [1, 5, 30])
def test_top_k_is_the_kl_of_buckets_and_a_lower_bound(k):
    ours, theirs, batch = example(k, k, sharpness=1.5)

    def buckets(logits):
        rest = logits.scatter(2, batch["teacher_ids"], -torch.inf).logsumexp(2, keepdim=True)
        return torch.cat([logits.gather(2, batch["teacher_ids"]), rest], 2)

    for temperature in (1, 2):
        wanted = dense(buckets(ours), buckets(theirs), batch["y"].clamp(max=0), temperature)
        assert_same(distillation_loss(ours, batch, temperature=temperature), wanted, ours, 2e-3)
    assert 0 < distillation_loss(ours, batch) < dense(ours, theirs, batch["y"])
    assert distillation_loss(theirs, batch, temperature=2).item() == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("temperature", [None, 0.8, 1.3])
def test_many_samples_give_dense_kl_at_other_temperatures_too(temperature):
    ours, theirs, batch = example(0, 1, size=10, sharpness=1)
    ids = torch.multinomial(theirs.softmax(-1).flatten(0, 1), 20_000, True).view(4, 16, -1)
    batch = {"y": batch["y"], "teacher_samples": ids, "teacher_temperature": torch.ones(4)}
    batch["teacher_log_probs"] = theirs.log_softmax(-1).gather(2, ids).half()
    found = distillation_loss(ours, batch, temperature=temperature, hard_weight=0.2)
    assert_same(found, dense(ours, theirs, batch["y"], temperature or 1, 0.2), ours, 5e-3)


def test_chat_labels_are_shifted_and_fillers_count_for_nothing():
    ours, _, batch = example(0, 5)
    batch["y"][:, -1] = -100
    chat = {"labels": batch["y"].roll(1, 1), **{k: v for k, v in batch.items() if k != "y"}}
    each = distillation_loss(ours, batch, hard_weight=0.5, reduction="none")
    assert torch.equal(each != 0, batch["y"] >= 0)
    torch.testing.assert_close(distillation_loss(ours, chat, hard_weight=0.5), each[each != 0].mean())
    marked = chat | {"is_filler": torch.arange(4) >= 3}
    torch.testing.assert_close(
        distillation_loss(ours, marked, hard_weight=0.5), each[:3][each[:3] != 0].mean()
    )


def test_accumulated_batches_add_up_to_one_large_one():
    ours, _, batch = example(0, 5)
    batch["y"][0] = -100
    parts = [{k: v[rows] for k, v in batch.items()} for rows in (slice(1), slice(1, 2), slice(2, 4))]
    divisor = loss_divisor(parts)
    added = sum(
        distillation_loss(own, part, divisor=divisor)
        for own, part in zip(ours.split([1, 1, 2]), parts, strict=True)
    )
    assert_same(added, distillation_loss(ours, batch), ours)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_certain_models_and_forbidden_tokens_give_finite_gradients(dtype):
    ours, _, batch = example(0, 5, sharpness=200)
    ours = F.pad(ours.detach(), (0, 3), value=-torch.inf).to(dtype).requires_grad_()
    (loss := distillation_loss(ours, batch, temperature=2, hard_weight=0.1)).backward()
    assert (loss.dtype, bool(loss.isfinite()), bool(ours.grad.isfinite().all())) == (
        torch.float32,
        True,
        True,
    )


def test_misuse_is_named():
    ours, _, batch = example(0, 5)
    for call, cause in [
        (lambda: distillation_loss(ours[:, :-1], batch), "without shifting"),
        (lambda: distillation_loss(ours[..., :9], batch), "must have the stream's vocabulary"),
        (lambda: distillation_loss(ours, {"y": batch["y"]}), "needs a stream with a .teacher."),
        (lambda: distillation_loss(ours, batch, temperature=0), "above 0"),
        (lambda: preference_loss(ours, batch), "needs a chat_dpo stream"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            call()
