import pytest
import torch.nn.functional as F

from runs import assert_matches_plain_loop, train


def unsupported(_):
    raise RuntimeError("no kernel for this device")


@pytest.mark.parametrize(
    ("spoil", "said"), [(lambda out: out * 1.1, "other results"), (unsupported, "no kernel")]
)
def test_experts_do_without_a_faulty_grouped_matmul(spoil, said, config, models, chats, monkeypatch):
    from hp_trainer.trainer.model import spec

    real, probe = F.grouped_mm, spec.probe

    def probed_then_faulty(*given, **named):
        """The probe runs on the host, and the fault is the device's."""
        method = probe(*given, **named)
        monkeypatch.setattr(F, "grouped_mm", lambda *tensors, **keys: spoil(real(*tensors, **keys)))
        return method

    monkeypatch.setattr(spec, "probe", probed_then_faulty)
    with pytest.warns(UserWarning, match=f"grouped matmuls are off on cpu.*{said}"):
        train(config := config | {"model.name_or_path": models("mixtral")})
    monkeypatch.undo()
    assert_matches_plain_loop(config, chats)
