import hashlib
from pathlib import Path

import numpy as np
import pytest
import scipy
import torch
import torch.nn.functional as F
from helpers import call, launch, picture, random_vit
from safetensors.torch import save_file
from scipy.spatial.distance import cdist
from torch_fidelity import feature_extractor_inceptionv3 as inception
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric
from torch_fidelity.metric_isc import isc_features_to_metric
from torchvision.transforms import v2

import fid
import sample
from fid import Moments, frechet, inception_score, precision_recall
from support import download, pretrained
from support.errors import UserError
from support.images import Images

DINO = "--features", "dinov2-s"


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def moments(features):
    streamed = Moments(features.shape[1])
    for part in features.split(7):
        streamed.add(part)
    return streamed.result()


def their_distance(a, b):
    statistics = [fid_features_to_statistics(features.double()) for features in (a, b)]
    return fid_statistics_to_metric(*statistics, False)["frechet_inception_distance"]


@pytest.mark.parametrize("rank", [30, 5])
def test_frechet_of_gaussians_with_shared_axes(rank):
    axes, (a, b), mean = torch.linalg.qr(normal(30, 30)).Q, normal(2, 30).abs(), normal(30, seed=1)
    a[rank:], b[rank + 3 :] = 0, 0
    distance = frechet(mean, axes * a**2 @ axes.T, 0 * mean, axes * b**2 @ axes.T)
    assert distance == pytest.approx((mean.square().sum() + (a - b).square().sum()).item(), rel=1e-6)


def test_frechet_matches_torch_fidelity():
    a, b = 100 + normal(200, 16) @ normal(16, 16, seed=1), 100 + normal(150, 16, seed=2)
    assert frechet(*moments(a), *moments(b)) == pytest.approx(their_distance(a, b), rel=1e-8)


def test_fewer_samples_than_dimensions_score_zero_against_themselves():
    for features in (
        normal(10, 300),
        (normal(2, 512) - 1).relu(),
    ):  # the second is mostly dead, as after a ReLU
        assert frechet(*moments(features), *moments(features)) < 1e-6


def test_kid_is_the_cubic_kernels_mmd_and_has_no_bias():
    a, b = normal(30, 8), normal(30, 8, seed=1) + 0.5

    def mean_kernel(x, y):
        return np.mean(
            [(u @ v / 8 + 1) ** 3 for i, u in enumerate(x) for j, v in enumerate(y) if x is not y or i != j]
        )

    expected = mean_kernel(a, a) + mean_kernel(b, b) - 2 * mean_kernel(a, b)
    assert fid.kernel_distance(a, b) == pytest.approx(expected)
    same = [fid.kernel_distance(normal(10, 64, seed=s), normal(40, 64, seed=100 + s)) for s in range(40)]
    assert abs(np.mean(same)) < 3 * scipy.stats.sem(same)


@pytest.mark.slow
def test_fd_dinov2_prepares_pictures_and_positions_as_dgm_eval_does(monkeypatch):
    monkeypatch.setattr(pretrained, "FD_DINOV2", "vit_small_patch14_dinov2.lvd142m")  # the same, but narrower
    vit, weights = random_vit(pretrained.FD_DINOV2)
    for block in vit.blocks:  # they start almost switched off
        block.ls1.gamma.data.fill_(1)
    vit.pos_embed.data.normal_()
    save_file(vit.state_dict(), weights)
    photo = picture(0, 256, 256)
    steps = v2.Resize((224, 224), v2.InterpolationMode.BICUBIC), v2.ToImage(), v2.ToDtype(torch.float32, True)
    image = v2.Compose([*steps, v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])(photo)
    centres = (torch.arange(16) + 0.5) / 16.1 * 2 - 1  # Meta's code adds 0.1 to the number of patches
    grid = torch.stack(torch.meshgrid(centres, centres, indexing="xy"), dim=-1)[None]
    table = vit.pos_embed[0, 1:].T.reshape(1, -1, 37, 37)
    patches = vit.patch_embed.proj(image[None]) + F.grid_sample(table, grid, "bicubic", "border", False)
    tokens = torch.cat([vit.cls_token + vit.pos_embed[:, :1], patches.flatten(2).mT], dim=1)
    extract = fid.extractor("fd-dinov2", 256, weights, torch.device("cpu"))
    ours = extract(torch.tensor(np.array(photo))[None])["pool"]
    torch.testing.assert_close(ours, vit.norm(vit.blocks(tokens))[:, 0], atol=1e-3, rtol=0)


def test_the_inception_score_counts_the_classes_of_samples_ordered_by_class():
    logits = 20 * torch.eye(10).repeat_interleave(103, dim=0)[:1027] + normal(1027, 10)
    assert 9 < inception_score(logits) < 10  # unshuffled, it is about 1
    p = scipy.special.softmax(normal(20_000, 5).numpy(), axis=1)
    unsplit = np.exp(scipy.stats.entropy(p, p.mean(axis=0), axis=1).mean())
    assert inception_score(normal(20_000, 5)) == pytest.approx(unsplit, rel=1e-3)


def test_precision_and_recall_match_brute_force(monkeypatch):
    monkeypatch.setattr(fid, "CHUNK", 37)
    generated, real = 500 + 0.7 * normal(300, 6), 500.5 + normal(200, 6, seed=1)

    def inside(points, centres):
        return (cdist(points, centres) <= np.sort(cdist(centres, centres))[:, 3]).any(axis=1).mean()

    expected = inside(generated, real), inside(real, generated)
    assert precision_recall(generated.float(), real.float()) == pytest.approx(expected)
    assert expected[0] > expected[1] + 0.1


def test_too_few_images_name_the_minimum():
    with pytest.raises(UserError, match="at least 4"):
        precision_recall(normal(3, 2), normal(9, 2))
    with pytest.raises(UserError, match="at least 10"):
        inception_score(normal(9, 5))


def test_folder_npz_moments_and_processes_agree(pipeline, capsys):
    cats, dogs = pipeline / "photos/cats", pipeline / "photos/dogs"
    direct = call(fid, cats, dogs, *DINO, "--size", 32)
    assert "bias" in capsys.readouterr().err
    assert (direct["generated_count"], direct["reference_count"], direct["reference"]) == (12, 10, str(dogs))
    assert not {"fid", "sfid", "inception_score"} & set(direct) and direct["frechet"] > 1
    np.savez("cats.npz", Images(cats).read(range(12), 32)[1])
    call(fid, dogs, "--save", "dogs.npz", *DINO, "--size", 32)
    others = call(fid, "cats.npz", "dogs.npz", *DINO), launch("fid.py", "cats.npz", dogs, *DINO, processes=2)
    for other in others:
        for key in ("frechet", "precision", "recall", "reference_count"):
            assert other[key] == pytest.approx(direct[key], rel=1e-4)
    assert call(fid, "dogs.npz", cats, *DINO)["frechet"] == pytest.approx(direct["frechet"], rel=1e-4)
    with pytest.raises(UserError, match="moments of dinov2-s features, not resnet50.a1_in1k"):
        call(fid, cats, "dogs.npz", "--features", "resnet50")
    with pytest.raises(UserError, match="32-pixel"):
        call(fid, cats, "dogs.npz", *DINO, "--size", 64)
    np.savez("untagged.npz", mu=np.zeros(2048), sigma=np.eye(2048))
    with pytest.raises(UserError, match="moments of inception"):
        call(fid, cats, "untagged.npz", "--features", "resnet50")


@pytest.mark.slow
def test_mixed_sizes_get_the_training_crop():
    for folder in ("photos", "crops"):
        Path(folder).mkdir()
    for i in range(5):
        photo = picture(i, 32, 40 + 10 * i)
        photo.save(f"photos/{i}.png")
        photo.crop((4 + 5 * i, 0, 36 + 5 * i, 32)).save(f"crops/{i}.png")
    result = call(fid, "crops", "photos", "--features", "resnet50.a1_in1k")
    assert result["frechet"] < 1e-3 and (result["precision"], result["recall"], result["size"]) == (1, 1, 32)


def test_a_sample_folder_is_scored_without_its_grid(pipeline):
    out = call(sample, "--ckpt", pipeline / "run", "--steps", 1, "--num", 6)["out"]
    picture(0).save(out / "for-slides.png")
    assert call(fid, out, pipeline / "photos", *DINO)["generated_count"] == 6


def test_the_inception_path_on_random_weights(pipeline, monkeypatch):
    with monkeypatch.context() as patch:  # an untrained network, to save in the published format
        patch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: None)
        patch.setattr(inception.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        net = inception.FeatureExtractorInceptionV3("", ["2048", "logits_unbiased"])
    torch.manual_seed(0)
    for weight in (p for p in net.parameters() if p.ndim > 1):
        torch.nn.init.kaiming_normal_(weight)
    for name, values in net.state_dict().items():
        if name.endswith(("running_mean", "running_var", "bn.bias")):
            values.add_(0.1 * torch.rand_like(values))
    torch.save(net.state_dict(), "weights.pth", _use_new_zipfile_serialization=False)
    published = hashlib.sha256(Path("weights.pth").read_bytes()).hexdigest()
    monkeypatch.setattr(pretrained, "INCEPTION_SHA256", published)
    monkeypatch.setattr(
        download, "from_url", lambda url, *_: Path("adm.npz" if "VIRTUAL" in url else "weights.pth")
    )
    nodes = []
    net.Mixed_6d.branch1x1.register_forward_hook(lambda _, __, output: nodes.append(output))
    cats, dogs = (Images(pipeline / "photos" / name).read(range(10), 256)[1] for name in ("cats", "dogs"))
    (pool, logits), (real, _) = (net(pixels.permute(0, 3, 1, 2)) for pixels in (cats, dogs))
    spatial = np.moveaxis(nodes[0][:, :7].numpy(), 1, -1).reshape(10, 2023).astype(float)
    np.savez("cats.npz", cats)
    stored = fid_features_to_statistics(real.double() + 1)  # as in ADM's batch, not the moments of its images
    np.savez("adm.npz", dogs, **stored, mu_s=spatial.mean(0) + 2, sigma_s=np.cov(spatial.T))

    result = call(fid, "cats.npz", "imagenet256-adm")
    assert result["fid"] == pytest.approx(their_distance(pool, real + 1), rel=1e-3)
    assert result["sfid"] == pytest.approx(4 * 2023, rel=1e-4)
    assert result["inception_score"] == pytest.approx(isc_features_to_metric(logits)["inception_score_mean"])
    assert (result["precision"], result["recall"]) == precision_recall(pool, real)
    torch.save(net.state_dict(), "other.pth")
    other = pretrained.inception(Path("other.pth"), torch.device("cpu"))
    torch.testing.assert_close(other(cats[:1])["pool"], pool[:1], atol=1e-3, rtol=1e-3)


def test_samples_are_never_enlarged_to_meet_sharper_images(pipeline):
    np.savez("small.npz", Images(pipeline / "photos").read(range(8), 16)[1])
    call(fid, pipeline / "photos", "--save", "large.npz", *DINO, "--size", 32)
    for reference in (["large.npz"], ["large.npz", "--size", 32], [pipeline / "photos", "--size", 32]):
        with pytest.raises(UserError, match="would be enlarged to 32.*at --size 16"):
            call(fid, "small.npz", *reference, *DINO)
    call(fid, "small.npz", "--save", "enlarged.npz", *DINO, "--size", 32)
    assert call(fid, "small.npz", "enlarged.npz", *DINO, "--size", 32)["frechet"] < 1e-2  # both sides alike
    with pytest.raises(UserError, match="would be enlarged"):
        call(fid, "enlarged.npz", "large.npz", *DINO)


def test_a_different_mix_of_classes_is_said_beside_the_score(pipeline, capsys):
    photos, flags = pipeline / "photos", (*DINO, "--size", 32)
    call(fid, photos, "--save", "moments.npz", *flags)
    assert call(fid, photos, "moments.npz", *flags)["class_mix_difference"] == 0
    assert "class_mix_difference" not in call(fid, photos / "cats", photos, *flags)
    assert "mixes of classes" not in capsys.readouterr().err
    out = call(sample, "--ckpt", pipeline / "run", "--steps", 1, "--num", 4, "--classes", "dogs")["out"]
    for reference in (photos, "moments.npz"):
        assert call(fid, out, reference, *flags)["class_mix_difference"] == pytest.approx(14 / 24)
        assert "mixes of classes differ by 58%" in capsys.readouterr().err
