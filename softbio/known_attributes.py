"""The default ``AttributeSpec`` of each known attribute name.

Only training and config migration read these. Other code reads the specs in a model's config.
"""

import re
from collections.abc import Mapping
from itertools import chain
from typing import Any

from softbio.attributes import PERCEIVED_GROUP, AttributeSpec, Part, Zone
from softbio.errors import UnknownAttributeError


def _make_spec(
    label: str,
    group: str,
    parts: tuple[Part, ...] = tuple(Part),
    zone: Zone | None = None,
    **fields: Any,
) -> AttributeSpec:
    fields.setdefault("described", group not in (_PERSON, _APPEARANCE))
    return AttributeSpec(label=label, group=group, parts=parts, zone=zone, **fields)


_ON_HEAD = (Part.HEAD,)
_ON_TORSO = (Part.TORSO,)
_ON_LEGS = (Part.LEGS,)
_ON_FEET = (Part.FEET,)
_HEAD_AND_TORSO = (Part.HEAD, Part.TORSO)
_TORSO_AND_LEGS = (Part.TORSO, Part.LEGS)
_HEAD_TO_LEGS = (Part.HEAD, Part.TORSO, Part.LEGS)
_TOP = ("top",)
_BOTTOM = ("bottom",)
_FOOTWEAR = ("footwear",)
_PERSON = PERCEIVED_GROUP
_HEAD = "Head and accessories"
_UPPER = "Upper body"
_LOWER = "Lower body"
_FEET = "Footwear"
_CARRIED = "Carrying"
_APPEARANCE = "Judgements of looks"
_FEMALE = "Perceived as female"
_PETA = {
    "accessoryHat": _make_spec("Hat", _HEAD, _ON_HEAD, Zone(0.0, 0.25)),
    "hairLong": _make_spec("Long hair", _HEAD, _ON_HEAD, Zone(0.0, 0.33)),
    "accessorySunglasses": _make_spec("Sunglasses", _HEAD, _ON_HEAD),
    "accessoryMuffler": _make_spec("Scarf", _HEAD, _HEAD_AND_TORSO),
    "accessoryNothing": _make_spec("No accessory", _HEAD, _HEAD_AND_TORSO, described=False),
    "upperBodyCasual": _make_spec("Casual top", _UPPER, _ON_TORSO, described=False),
    "upperBodyFormal": _make_spec("Formal top", _UPPER, _ON_TORSO, slots=_TOP),
    "upperBodyJacket": _make_spec("Jacket", _UPPER, _ON_TORSO, slots=_TOP),
    "upperBodyTshirt": _make_spec("T-shirt", _UPPER, _ON_TORSO, slots=_TOP),
    "upperBodyShortSleeve": _make_spec("Short sleeves", _UPPER, _ON_TORSO, Zone(0.15, 0.55)),
    "upperBodyVNeck": _make_spec("V-neck", _UPPER, _ON_TORSO),
    "upperBodyLogo": _make_spec("Logo on top", _UPPER, _ON_TORSO),
    "upperBodyPlaid": _make_spec("Plaid top", _UPPER, _ON_TORSO, slots=("pattern",)),
    "upperBodyThinStripes": _make_spec("Thin stripes", _UPPER, _ON_TORSO, slots=("pattern",)),
    "upperBodyOther": _make_spec("Other kind of top", _UPPER, _ON_TORSO, described=False),
    "lowerBodyCasual": _make_spec("Casual legwear", _LOWER, _ON_LEGS, described=False),
    "lowerBodyFormal": _make_spec("Formal legwear", _LOWER, _ON_LEGS, slots=_BOTTOM),
    "lowerBodyJeans": _make_spec("Jeans", _LOWER, _ON_LEGS, Zone(0.48, 0.95), slots=_BOTTOM),
    "lowerBodyTrousers": _make_spec("Trousers", _LOWER, _ON_LEGS, slots=_BOTTOM),
    "lowerBodyShorts": _make_spec("Shorts", _LOWER, _ON_LEGS, Zone(0.48, 0.90), slots=_BOTTOM),
    "lowerBodyShortSkirt": _make_spec("Short skirt", _LOWER, _ON_LEGS, slots=_BOTTOM),
    "footwearSneaker": _make_spec("Sneakers", _FEET, _ON_FEET, Zone(0.78, 1.0), slots=_FOOTWEAR),
    "footwearLeatherShoes": _make_spec(
        "Leather shoes", _FEET, _ON_FEET, Zone(0.78, 1.0), slots=_FOOTWEAR
    ),
    "footwearSandals": _make_spec("Sandals", _FEET, _ON_FEET, slots=_FOOTWEAR),
    "footwearShoes": _make_spec("Other shoes", _FEET, _ON_FEET, described=False),
    "carryingBackpack": _make_spec("Backpack", _CARRIED, _ON_TORSO, Zone(0.15, 0.55)),
    "carryingMessengerBag": _make_spec("Messenger bag", _CARRIED, _TORSO_AND_LEGS),
    "carryingPlasticBags": _make_spec("Plastic bag", _CARRIED, _TORSO_AND_LEGS),
    "carryingOther": _make_spec(
        "Carrying something else", _CARRIED, _TORSO_AND_LEGS, described=False
    ),
    "carryingNothing": _make_spec("Carrying nothing", _CARRIED, _TORSO_AND_LEGS, described=False),
    "personalMale": _make_spec("Perceived as male", _PERSON, _HEAD_TO_LEGS, opposite=_FEMALE),
    "personalLess30": _make_spec("Looks 16 to 30", _PERSON, _HEAD_TO_LEGS),
    "personalLess45": _make_spec("Looks 31 to 45", _PERSON, _HEAD_TO_LEGS),
    "personalLess60": _make_spec("Looks 46 to 60", _PERSON, _HEAD_TO_LEGS),
    "personalLarger60": _make_spec("Looks over 60", _PERSON, _HEAD_TO_LEGS),
}

_HAIR = "Hair"
_BEARD = "Facial hair"
_WORN = "Worn"
_EXPRESSION = "Expression"
_PHOTO = "Photo"
# The aligned CelebA frame is 178 x 218, with the eyes at y = 112 and the mouth at y = 153.
_EYES = Zone(92 / 218, 132 / 218, 45 / 178, 133 / 178)
_MOUTH = Zone(133 / 218, 173 / 218, 55 / 178, 123 / 178)
_CROWN = Zone(0.0, 92 / 218)
_JUDGEMENTS = (
    "Attractive Chubby Double_Chin Big_Nose Pointy_Nose Big_Lips Narrow_Eyes Bags_Under_Eyes "
    "Arched_Eyebrows Bushy_Eyebrows High_Cheekbones Oval_Face Pale_Skin Rosy_Cheeks "
    "Receding_Hairline Heavy_Makeup"
)
_CELEBA = {
    "Smiling": _make_spec("Smiling", _EXPRESSION, zone=_MOUTH),
    "Mouth_Slightly_Open": _make_spec("Mouth open", _EXPRESSION),
    "Eyeglasses": _make_spec("Glasses", _WORN, zone=_EYES),
    "Wearing_Hat": _make_spec("Hat", _WORN, zone=_CROWN),
    "Wearing_Earrings": _make_spec("Earrings", _WORN),
    "Wearing_Necklace": _make_spec("Necklace", _WORN),
    "Wearing_Necktie": _make_spec("Necktie", _WORN),
    "Wearing_Lipstick": _make_spec("Lipstick", _WORN),
    "Black_Hair": _make_spec("Black hair", _HAIR, slots=("hair",)),
    "Blond_Hair": _make_spec("Blond hair", _HAIR, slots=("hair",)),
    "Brown_Hair": _make_spec("Brown hair", _HAIR, slots=("hair",)),
    "Gray_Hair": _make_spec("Grey hair", _HAIR, slots=("hair",)),
    "Straight_Hair": _make_spec("Straight hair", _HAIR, slots=("hairstyle",)),
    "Wavy_Hair": _make_spec("Wavy hair", _HAIR, slots=("hairstyle",)),
    "Bangs": _make_spec("Fringe", _HAIR),
    "Bald": _make_spec("Bald", _HAIR, slots=("hair", "hairstyle")),
    "No_Beard": _make_spec("No beard", _BEARD, described=False),
    "5_o_Clock_Shadow": _make_spec("Stubble", _BEARD),
    "Mustache": _make_spec("Moustache", _BEARD),
    "Goatee": _make_spec("Goatee", _BEARD),
    "Sideburns": _make_spec("Sideburns", _BEARD),
    "Male": _make_spec("Perceived as male", _PERSON, opposite=_FEMALE),
    "Young": _make_spec("Perceived as young", _PERSON, opposite="Not perceived as young"),
    "Blurry": _make_spec("Blurry photo", _PHOTO, described=False),
    **{
        name: _make_spec(name.replace("_", " ").capitalize(), _APPEARANCE, judgement=True)
        for name in _JUDGEMENTS.split()
    },
}

_PA100K = {
    "Hat": _make_spec("Hat", _HEAD, _ON_HEAD),
    "Glasses": _make_spec("Glasses", _HEAD, _ON_HEAD),
    "ShortSleeve": _make_spec("Short sleeves", _UPPER, _ON_TORSO),
    "LongSleeve": _make_spec("Long sleeves", _UPPER, _ON_TORSO, described=False),
    "UpperStride": _make_spec("Striped top", _UPPER, _ON_TORSO, slots=("pattern",)),
    "UpperLogo": _make_spec("Logo on top", _UPPER, _ON_TORSO),
    "UpperPlaid": _make_spec("Plaid top", _UPPER, _ON_TORSO, slots=("pattern",)),
    "UpperSplice": _make_spec("Colour-block top", _UPPER, _ON_TORSO),
    "LongCoat": _make_spec("Long coat", _UPPER, _TORSO_AND_LEGS, slots=_TOP),
    "LowerStripe": _make_spec("Striped legwear", _LOWER, _ON_LEGS),
    "LowerPattern": _make_spec("Patterned legwear", _LOWER, _ON_LEGS),
    "Trousers": _make_spec("Trousers", _LOWER, _ON_LEGS, slots=_BOTTOM),
    "Shorts": _make_spec("Shorts", _LOWER, _ON_LEGS, slots=_BOTTOM),
    "Skirt&Dress": _make_spec("Skirt or dress", _LOWER, _ON_LEGS, slots=_BOTTOM),
    "boots": _make_spec("Boots", _FEET, _ON_FEET, slots=_FOOTWEAR),
    "Backpack": _make_spec("Backpack", _CARRIED, _ON_TORSO),
    "HandBag": _make_spec("Handbag", _CARRIED, _TORSO_AND_LEGS),
    "ShoulderBag": _make_spec("Shoulder bag", _CARRIED, _TORSO_AND_LEGS),
    "HoldObjectsInFront": _make_spec("Holding something in front", _CARRIED, _ON_TORSO),
    "Female": _make_spec("Perceived as female", _PERSON, _HEAD_TO_LEGS),
    "AgeLess18": _make_spec("Looks under 18", _PERSON, _HEAD_TO_LEGS),
    "Age18-60": _make_spec("Looks 18 to 60", _PERSON, _HEAD_TO_LEGS),
    "AgeOver60": _make_spec("Looks over 60", _PERSON, _HEAD_TO_LEGS),
    "Front": _make_spec("Seen from the front", "View", described=False),
    "Side": _make_spec("Seen from the side", "View", described=False),
    "Back": _make_spec("Seen from behind", "View", described=False),
}

_COLOURS = "black white grey red orange yellow green blue purple pink brown"
_PEOPLE = {
    "hat": _make_spec("Hat", _HEAD, _ON_HEAD, Zone(0.0, 0.25), slots=("headwear",)),
    "helmet": _make_spec("Helmet", _HEAD, _ON_HEAD, slots=("headwear",)),
    "glasses": _make_spec("Glasses", _HEAD, _ON_HEAD, slots=("eyewear",)),
    "sunglasses": _make_spec("Sunglasses", _HEAD, _ON_HEAD, slots=("eyewear",)),
    "long_hair": _make_spec("Long hair", _HEAD, _ON_HEAD, Zone(0.0, 0.33)),
    "t_shirt": _make_spec("T-shirt", _UPPER, _ON_TORSO, slots=_TOP),
    "shirt": _make_spec("Shirt", _UPPER, _ON_TORSO, slots=_TOP),
    "sweater": _make_spec("Sweater", _UPPER, _ON_TORSO, slots=_TOP),
    "jacket": _make_spec("Jacket", _UPPER, _ON_TORSO, slots=(*_TOP, "sleeves")),
    "coat": _make_spec("Coat", _UPPER, _TORSO_AND_LEGS, needs=Part.TORSO, slots=(*_TOP, "sleeves")),
    "suit": _make_spec("Suit", _UPPER, _ON_TORSO, slots=(*_TOP, "sleeves")),
    "dress": _make_spec("Dress", _UPPER, _TORSO_AND_LEGS, slots=_TOP + _BOTTOM),
    "tie": _make_spec("Tie", _UPPER, _ON_TORSO),
    "scarf": _make_spec("Scarf", _UPPER, _HEAD_AND_TORSO),
    "short_sleeves": _make_spec(
        "Short sleeves", _UPPER, _ON_TORSO, Zone(0.15, 0.55), slots=("sleeves",)
    ),
    "stripes": _make_spec("Stripes", _UPPER, _ON_TORSO, slots=("pattern",)),
    "plaid": _make_spec("Plaid", _UPPER, _ON_TORSO, slots=("pattern",)),
    "logo": _make_spec("Logo", _UPPER, _ON_TORSO),
    "jeans": _make_spec("Jeans", _LOWER, _ON_LEGS, Zone(0.48, 0.95), slots=_BOTTOM),
    "trousers": _make_spec("Trousers", _LOWER, _ON_LEGS, slots=_BOTTOM),
    "shorts": _make_spec("Shorts", _LOWER, _ON_LEGS, Zone(0.48, 0.90), slots=_BOTTOM),
    "skirt": _make_spec("Skirt", _LOWER, _ON_LEGS, slots=_BOTTOM),
    "sneakers": _make_spec("Sneakers", _FEET, _ON_FEET, Zone(0.78, 1.0), slots=_FOOTWEAR),
    "boots": _make_spec("Boots", _FEET, _ON_FEET, slots=_FOOTWEAR),
    "sandals": _make_spec("Sandals", _FEET, _ON_FEET, slots=_FOOTWEAR),
    "heels": _make_spec("Heels", _FEET, _ON_FEET, slots=_FOOTWEAR),
    "backpack": _make_spec("Backpack", _CARRIED, _ON_TORSO, Zone(0.15, 0.55)),
    "bag": _make_spec("Bag", _CARRIED, _TORSO_AND_LEGS, needs=Part.TORSO),
    **{
        f"{slot}_{colour}": _make_spec(
            f"{colour.capitalize()} {noun}",
            f"Colour of {noun}",
            parts,
            slots=(slot,),
            colour=colour,
        )
        for slot, noun, parts in (("top", "top", _ON_TORSO), ("bottom", "legwear", _ON_LEGS))
        for colour in _COLOURS.split()
    },
    "male": _make_spec(
        "Perceived as male", _PERSON, _HEAD_TO_LEGS, opposite=_FEMALE, needs=Part.HEAD
    ),
    "child": _make_spec("Perceived as a child", _PERSON, _HEAD_TO_LEGS, needs=Part.HEAD),
}
_VISIBILITY = {
    "person": _make_spec("A person", "In view", described=False),
    **{
        f"{part.name.lower()}_in_view": _make_spec(
            f"{part.name.capitalize()} in view", "In view", (part,), described=False
        )
        for part in Part
    },
}

#: The 35 of PETA's attributes that its benchmark uses.
PETA_ATTRIBUTES = list(_PETA)

#: Columns that hold male or female, and not yes or no.
GENDER_COLUMNS = ("gender", "sex")

_SPECS = _PEOPLE | _PETA | _CELEBA | _PA100K | _VISIBILITY
_RANK = {name: rank for rank, name in enumerate(_SPECS)}
# Whole words that classify an unknown name as gender or age, or as a judgement of appearance.
_GENDER_OR_AGE = re.compile(
    r"\b((fe)?male|(wo)?m[ae]n|gender|sex|boy|girl|aged?|old|young|child|kid|teen(ager)?|adult"
    r"|elderly|senior|baby)\b"
)
_APPEARANCE_JUDGEMENT = re.compile(
    r"\b((un)?attractive(ness)?|beaut(y|iful)|pretty|handsome|ugly|sexy)\b"
)


def normalise_name(name: str) -> str:
    """Reduce ``name`` to its lower-case letters and digits, for matching.

    >>> normalise_name(" Distance (m)")
    'distancem'
    """
    return re.sub(r"[\W_]", "", name.casefold())


def find_name(text: str, labels: Mapping[str, str]) -> str | None:
    """Return the key of ``labels`` matching ``text``: exactly, or by normalised name or label.

    >>> find_name("long hair", {"hat": "Hat", "hairLong": "Long hair"})
    'hairLong'
    """
    if text in labels:
        return text
    normalised = normalise_name(str(text))
    by_name = (name for name in labels if normalise_name(name) == normalised)
    by_label = (name for name, label in labels.items() if normalise_name(label) == normalised)
    return next(chain(by_name, by_label), None) if normalised else None


def match_column(column: str, specs: Mapping[str, AttributeSpec]) -> str | None:
    """Return the key of ``specs`` that matches ``column`` by name, label or default label.

    >>> specs = get_default_specs(["hat", "Male"])
    >>> [match_column(column, specs) for column in ("accessoryHat", "Sex", "age")]
    ['hat', 'Male', None]
    """
    labels = {name: spec.label for name, spec in specs.items()}
    canonical_name = "male" if normalise_name(column) in GENDER_COLUMNS else column
    return find_name(column, labels) or find_name(get_default_spec(canonical_name).label, labels)


def resolve_name(text: str, labels: Mapping[str, str]) -> str:
    """Like ``find_name``, but raise an error that lists ``labels`` if ``text`` has no match."""
    if (name := find_name(text, labels)) is None:
        raise UnknownAttributeError(
            f"There is no attribute {text!r}. Use one of: {', '.join(labels)}."
        )
    return name


def to_spaced_words(name: str) -> str:
    """Split ``name``, in camelCase or snake_case, into lower-case words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_+", " ", name).strip().lower()


_SPECS_BY_NORMALISED_NAME = {
    normalise_name(key): spec
    for name, spec in reversed(_SPECS.items())
    for key in (spec.label, name)
}


def get_default_spec(name: str) -> AttributeSpec:
    """Return the spec of ``name``, a known name or label in any spelling, or else derive one.

    >>> [get_default_spec(name).label for name in ("hairLong", "LONG-HAIR", "hiVis_vest")]
    ['Long hair', 'Long hair', 'Hi vis vest']
    """
    if spec := _SPECS.get(name) or _SPECS_BY_NORMALISED_NAME.get(normalise_name(name)):
        return spec
    words = to_spaced_words(name) or name
    if _APPEARANCE_JUDGEMENT.search(words):
        return _make_spec(words.capitalize(), _APPEARANCE, judgement=True)
    return _make_spec(words.capitalize(), "Other", described=not _GENDER_OR_AGE.search(words))


def get_default_specs(names: list[str]) -> dict[str, AttributeSpec]:
    """Return the specs of ``names`` in display order: known names first, by group."""
    ordered = sorted(names, key=lambda name: _RANK.get(name, len(_RANK)))
    return {name: get_default_spec(name) for name in ordered}


def to_celeba_spelling(name: str) -> str:
    """Return CelebA's spelling of ``name`` if they differ only in case, and otherwise ``name``."""
    return next(
        (celeba_name for celeba_name in _CELEBA if celeba_name.lower() == name.lower()), name
    )
