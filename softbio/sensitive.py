"""Recognise names and prompts about traits that softbio never learns."""

import re

from softbio.known_attributes import to_spaced_words

_PERSON_NOUN = r"(person|people|m[ae]n|wom[ae]n|(fe)?male|guy|lady|girl|boy|child|kid|face|folk)s?"
_COLOUR = "(black|white|brown|yellow|colou?red)"
_WORN_ITEM = (
    r"(top|bottom|upper|lower|(upper|lower) body|cloth(es|ing)|outfit|uniform|\w*shirt|blouse"
    r"|sweater|jumper|hoodie|jacket|\w*coat|vest|suit|dress|skirt|trousers|pants|jeans|shorts"
    r"|legging|sock|shoe|boot|sneaker|footwear|hat|cap|helmet|scarf|tie|belt|glove|mask"
    r"|\w*glasses|\w*bag|backpack|umbrella|hair|beard)s?"
)
# In these phrases a colour describes an item, so they are removed before matching.
_ITEM_COLOUR_PATTERN = re.compile(
    rf"\b(face (mask|shield|covering|visor|guard)s?|{_WORN_ITEM}( colou?r)? (is|looks|non))\b"
)
_TOPICS = {
    "race or ethnicity": (
        r"races?(?! (bib|number|car|suit|helmet|track|day|bike))|(bi|multi|inter)?racial\w*"
        r"|\w*ethnic\w*|ancestry|nationality|caste|tribe|complexion|fitzpatrick"
        r"|skin ?(tone|colou?r|type)s?"
        r"|(dark|light|pale|fair|olive|black|white|brown)(er)? ?skin(ned)?"
        rf"|{_COLOUR} {_PERSON_NOUN}|{_PERSON_NOUN} of colou?r|(is|looks|non) {_COLOUR}$"
        r"|(caucasian|asian|african|european|hispanic|latin[oax]|arab|indian|chinese|japanese"
        r"|korean|mexican|oriental|aboriginal|gypsy|native american|pacific islander)s?"
        r"|indigenous|romani?|middle eastern"
    ),
    "religion": (
        r"religio\w+|faith|(muslim|christian|catholic|jew|hindu|sikh|buddhist|atheist|mormon)s?"
        r"|islam\w*|jewish|amish|orthodox|(hijab|niqab|bur[qk]a|kippah?|yarmulke|turban|nun|monk"
        r"|priest|rabbi|imam|hijabi)s?|crucifix|rosary|pray\w*"
    ),
    "health": (
        r"(un)?healthy?|ill(ness)?|sick(ness)?|diseases?|disab\w+|handicap\w*|pregnan\w+"
        r"|obes\w+|overweight|underweight|bmi|anorexi\w+|autis\w+|syndrome|cancer|covid"
        r"|diagnos\w+|depress\w+|mental\w*|addict\w*|drunk|blind|deaf|amput\w+|prosthe\w+"
        r"|wheelchairs?|crutch(es)?|hearing aids?|injur\w+|patients?"
    ),
    "sexuality": (
        r"(homo|hetero|bi|a|trans)?sexual\w*|(gay|lesbian|queer)s?|lgbt\w*|trans(gender\w*)?"
        rf"|straight {_PERSON_NOUN}"
    ),
}
RACE = next(iter(_TOPICS))


def find_sensitive_topic(text: str) -> str | None:
    """Return the protected trait that ``text``, a name or a prompt, refers to, if any.

    >>> list(map(find_sensitive_topic, ("perceivedRace", "a black hat", "race_bib", "a nun")))
    ['race or ethnicity', None, None, 'religion']
    """
    words = re.sub(r"[\W\d]+", " ", to_spaced_words(text)).strip()
    words = _ITEM_COLOUR_PATTERN.sub("item", words)
    return next(
        (topic for topic, pattern in _TOPICS.items() if re.search(rf"\b({pattern})\b", words)), None
    )
