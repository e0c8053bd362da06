"""The one place that turns names into encoders, scorers and methods, and those into a model."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from simid_jax.config import settings
from simid_jax.config.parts import Part, requires
from simid_jax.config.registry import Preset, Registry
from simid_jax.errors import InputError
from simid_jax.methods.base import Method
from simid_jax.methods.config import ModelConfig, Shapes
from simid_jax.methods.cosine_softmax import CosineSoftmax
from simid_jax.methods.prototypical import Prototypical
from simid_jax.methods.recipe import Recipe
from simid_jax.methods.relation import Relation
from simid_jax.methods.siamese import Siamese
from simid_jax.methods.siamese_heatmap import SiameseHeatmap
from simid_jax.methods.wiai_id import WiAiID
from simid_jax.methods.widff_id import WiDFFID
from simid_jax.methods.widual import WiDual
from simid_jax.models import episode_scorers, relation, scorers
from simid_jax.models.encoders import (
    conventional,
    densenet,
    packet_mlp,
    resnet,
    signature,
    two_stream,
)
from simid_jax.models.encoders.base import trait
from simid_jax.models.encoders.baselines import bilstm, cnn_gru, mlp, vit, whofi
from simid_jax.models.encoders.former_two_stream import FormerTwoStream, is_former
from simid_jax.models.seeding import seeded_rngs

METHODS = Registry(
    "method",
    Method,
    {
        "prototypical": Prototypical,
        "siamese": Siamese,
        "relation": Relation,
        "widff_id": WiDFFID,
        "wiai_id": WiAiID,
        "widual": WiDual,
        "siamese_heatmap": SiameseHeatmap,
        "cosine_softmax": CosineSoftmax,
    },
    positional=3,
    offered=("rngs",),
)
"""Each is called as `Method(encoder, scorer, config, rngs=rngs, **settings)`."""

SERIES_ENCODERS = Registry(
    "encoder",
    nnx.Module,
    {
        "se_resnet10": resnet.ResNet,
        "se_resnet18": Preset(resnet.ResNet, resnet.SE_RESNET18),
        "resnet10": Preset(resnet.ResNet, resnet.RESNET10),
        "densenet121": densenet.DenseNet,
        "two_stream": two_stream.TwoStream,
        "multi_scale_cnn": conventional.MultiScaleCNN,
        "dual_attention": conventional.DualAttention,
        "packet_mlp": packet_mlp.PacketMLP,
        "sensefi_mlp": mlp.MLP,
        "sensefi_bilstm": bilstm.BiLSTM,
        "sensefi_cnn_gru": cnn_gru.CNNGRU,
        "sensefi_vit": vit.ViT,
        "whofi": whofi.WhoFi,
    },
    positional=1,
    offered=("rngs", "spectrogram_bins", "frame_rate", "is_household"),
    if_required=("length",),
)
"""Each is called as `Encoder(channels, rngs=rngs, **settings)`, and with `length` if it needs it."""

_FORMER_ENCODERS = Registry(
    "encoder", nnx.Module, {"two_stream": FormerTwoStream}, positional=1, offered=("rngs",)
)

PICTURE_ENCODERS = Registry(
    "encoder",
    nnx.Module,
    {
        "baseline": Preset(signature.BaselineSignature, signature.BASELINE_WITHOUT_DROPOUT),
        "baseline_dropout": signature.BaselineSignature,
        "vgg16": signature.VGGSignature,
        "vgg19": Preset(signature.VGGSignature, signature.VGG19),
        "densenet121": signature.DenseNetSignature,
        "efficientnet_b0": signature.EfficientNetSignature,
        "mobilenet_v3": signature.MobileNetSignature,
    },
    positional=1,
    offered=("rngs",),
)
"""For methods that take pictures. A name may be in both registries of encoders."""

SCORERS = Registry(
    "scorer",
    scorers.Scorer,
    {
        "l2": scorers.L2,
        "sim": scorers.Sim,
        "sim_released": scorers.ReleasedSim,
        "cosine": scorers.Cosine,
        "mean_distance": scorers.MeanDistance,
        "relation": relation.RelationScorer,
        "simpleshot": episode_scorers.SimpleShot,
        "matching": episode_scorers.Matching,
        "ridge": episode_scorers.Ridge,
        "logistic": episode_scorers.Logistic,
        "bd_cspn": episode_scorers.BDCSPN,
        "laplacian": episode_scorers.LaplacianShot,
        "tim": episode_scorers.TIM,
        "pt_map": episode_scorers.PTMAP,
    },
    offered=("features", "rngs", "starts_as_distance"),
)
"""Each is called with its settings, and with those of the `offered` keywords that it takes."""

_NOMINAL_FEATURES = 512


def encoders_for(method: Part) -> Registry:
    """The registry in which a method's encoder is looked up."""
    return PICTURE_ENCODERS if method.kind.takes_pictures else SERIES_ENCODERS


def can_take_pictures(encoder: str | type) -> bool:
    """Whether a name or a class stands for an encoder of pictures, among others perhaps."""
    if isinstance(encoder, str) and ":" not in encoder:
        return PICTURE_ENCODERS.has(encoder)
    return trait(PICTURE_ENCODERS.part(encoder).kind, "input_kind") == "picture"


def has_weights(scorer: Part) -> bool:
    """Whether a scorer holds anything that training would have to set."""
    abstract = _abstract(lambda: scorer.create(features=_NOMINAL_FEATURES, rngs=nnx.Rngs(0)))
    return bool(jax.tree.leaves(nnx.state(abstract, nnx.Param, nnx.BatchStat)))


def scorer_for_test(choice: scorers.Scorer | type | str, features: int) -> scorers.Scorer:
    """A scorer as it is, or else a new one from a name or a class. That must need no training."""
    if isinstance(choice, scorers.Scorer):
        return choice
    part = SCORERS.part(choice)
    if not part.takes("rngs"):
        return part.create(features=features)
    if has_weights(part):
        raise InputError(
            f"--scorer={part.name} has weights to learn, so it can only test a run that trained it"
        )
    return part.create(features=features, rngs=nnx.Rngs(0))


def check_compatible(method: Part, encoder: Part, scorer: Part) -> None:
    """Refuses parts that cannot work together, by what they say of themselves."""
    method_flag, encoder_flag = f"--method={method.name}", f"--encoder={encoder.name}"
    scorer_flag = f"--scorer={scorer.name}"
    if (trait(encoder.kind, "input_kind") == "picture") != method.kind.takes_pictures:
        given = "pictures" if method.kind.takes_pictures else "time series"
        raise InputError(
            f"{method_flag} gives its encoder {given}, which are not the `input_kind` of {encoder_flag}"
        )
    if method.kind.compares_feature_maps and not hasattr(encoder.kind, "feature_map"):
        raise InputError(f"{method_flag} needs a `feature_map`, and {encoder_flag} has none")
    if method.kind.compares_feature_maps != scorer.kind.compares_feature_maps:
        raise InputError(
            f"{scorer_flag} does not apply to {method_flag}: only one compares feature maps"
        )
    if scorer.kind.is_transductive:
        raise InputError(
            f"{scorer_flag} is transductive: it needs all of an episode's queries, so a gallery "
            f"could not use the model. To test with it, give --test_scorer={scorer.name}"
        )
    if has_weights(scorer):
        if not method.kind.trains_scorer:
            raise InputError(
                f"{scorer_flag} does not apply to {method_flag}, which would not train it"
            )
        if not trait(encoder.kind, "wholly_learned"):
            raise InputError(
                f"{encoder_flag} is not wholly learned, so it takes only a scorer without weights, "
                "such as --scorer=l2"
            )


def model_config(
    method: str | type, encoder: str | type, scorer: str | type | None = None, *, shapes: Shapes
) -> ModelConfig:
    """Parts with their default settings. The default scorer is that of the method's first recipe."""
    chosen = METHODS.part(method)
    parts = (
        chosen,
        encoders_for(chosen).part(encoder),
        SCORERS.part(scorer or next(iter(chosen.kind.recipes.values())).scorer),
    )
    check_compatible(*parts)
    return ModelConfig(*parts, shapes)


def model_config_from_json(stored: Mapping[str, Any]) -> ModelConfig:
    """The inverse of `ModelConfig.to_json`. It ignores other keys, and imports nothing."""
    method, encoder = METHODS.from_json(stored.get("method")), stored.get("encoder")
    return ModelConfig(
        method=method,
        encoder=(_FORMER_ENCODERS if is_former(encoder) else encoders_for(method)).from_json(
            encoder
        ),
        scorer=SCORERS.from_json(stored.get("scorer")),
        shapes=settings.from_json(Shapes, stored.get("shapes"), "shapes"),
    )


def build(config: ModelConfig, recipe: Recipe | None = None) -> Method:
    """A model with fresh weights: those that the recipe starts from, or else those of seed 0."""
    rngs = seeded_rngs(recipe.seed if recipe else 0)
    method, shapes = config.method.kind, config.shapes
    length, *_, channels = method.input_shape(config.shapes)
    sizes = {"length": length} if requires(config.encoder.kind, "length") else {}
    if sizes and length is None:
        raise InputError(
            f"--encoder={config.encoder.name} needs the length of a window among its shapes"
        )
    spectrogram = {"spectrogram_bins": shapes.spectrogram_bins, "frame_rate": shapes.frame_rate}
    offered = spectrogram if shapes.spectrogram_bins else {}
    encoder = config.encoder.create(
        channels, rngs=rngs, is_household=shapes.is_household, **sizes, **offered
    )
    _settle_modes(encoder)
    encoder = method.adapt(encoder, config, rngs)
    # Finding the features traces a user's encoder, which most scorers can spare it.
    features = method.features_of(encoder, config) if config.scorer.takes("features") else None
    as_distance = recipe is None or recipe.scorer_starts_as_distance
    scorer = config.scorer.create(features=features, rngs=rngs, starts_as_distance=as_distance)
    _settle_modes(scorer)
    if as_distance:
        scorer.start_as_distance()
    return config.method.create(encoder, scorer, config, rngs=rngs)


def abstract_model(config: ModelConfig) -> Method:
    """The model with shapes in place of weights, for `with_weights` to fill."""
    return _abstract(lambda: build(config))


def _settle_modes(module: nnx.Module) -> None:
    """Stock attention cannot be called until it is told whether to drop out and to decode."""
    module.train()
    module.set_attributes(nnx.MultiHeadAttention, decode=False, raise_if_not_found=False)


def _abstract(create: Any) -> Any:
    try:
        return nnx.eval_shape(create)
    except jax.errors.JAXTypeError:  # A user's `__init__` may need the value of an array.
        return create()
