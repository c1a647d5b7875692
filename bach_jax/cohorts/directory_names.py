"""Classifies directory names as cases, classes, splits or acquisition parameters."""

import re
from collections.abc import Collection, Iterable

from bach_jax.cohorts.labels import find_bach_class


def _compile_alternatives(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_CASE_WORD = r"(?:case|patient|subject|participant|donor|person)"
_CASE_PREFIX = rf"(?:{_CASE_WORD}|^p(?![a-z])|^pat|^pid|^mrn|^subj)[-_ #]*(?:id|no)?[-_ #]*"
_NUMBER = r"\d+(?:[-_. ]\d+)*"
_BLOCK = r"(?:[a-z]{1,2}\d{0,2})?(?:[-_. ].*)?"  # a block, side or slide of the case
_NUMBERED_CASE = _compile_alternatives(
    rf".*?({_CASE_PREFIX}[a-z]{{0,3}}{_NUMBER}){_BLOCK}"
)  # left_patient7_b
_WORDED_CASE = _compile_alternatives(rf"((?:.*[-_ ])?{_CASE_WORD})((?:[-_ ].+)?)")  # patient_smith
_CODE = _compile_alternatives(
    rf"((?:[a-z]{{1,4}}[-_ ])?[a-z]{{0,4}}[-_ ]?{_NUMBER}){_BLOCK}"
)  # S21-4410B
_DATE = r"(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d|[0-3]\d[-_.]?[0-3]\d[-_.]?20\d\d"
_LEADING_DATE = _compile_alternatives(rf"^(?:{_DATE})[-_ ]+(?={_CASE_WORD}|p(?:at|id)?[-_ ]?\d)")
_DATE_OR_MAGNIFICATION = _compile_alternatives(rf"(?<=\d)[-_. ](?:{_DATE}|\d+x)(?![a-z\d]).*")
_PART = r"(?:left|right|(?:slide|block|visit|scan)[-_ ]?\d*)"
_PART_OF_CASE = _compile_alternatives(rf"^{_PART}[-_ ]", rf"[-_ ]{_PART}(?![a-z]).*")
_YEAR = _compile_alternatives(r".*(?<!\d)(?:199|20[0-3])\d")
_MIN_CODE_COUNT = 5  # fewer are as likely to be grades, sites or scanners

_COUNTED = r"(?:[-_ ]?\d.*|[-_ ][a-z]|(?-i:[A-Z]))"  # the end of batch2, site_b or siteB
_CATEGORY = _compile_alternatives(
    rf"(?:type|gr(?:ou)?p|cat|cls|gen|isup|her){_COUNTED}"
)  # may be a class
_MAGNIFICATION = _compile_alternatives(r"(?<![a-z\d])(?:(\d+(?:\.\d+)?) ?x|x ?(\d+))(?![a-z\d])")
_ACQUISITION = _compile_alternatives(
    r"(?:mag[-_ ]?)?(?:\d+(?:\.\d+)? ?x|x ?\d+)(?:[-_ ].*)?",  # 40X
    r"\d+ ?(?:px|um|µm)|\d+x\d+",  # 256px
    rf"(?:mag|magnification|zoom|level|lvl|scale|size|px|mpp){_COUNTED}",
    rf"(?:site|cent(?:er|re)|hosp(?:ital)?|lab|cohort|scanner|scan|cam|ch){_COUNTED}",
    rf"(?:batch|set|part|run|exp|rep|step|seed|day|week|year|aug|rot|copy|ver|v){_COUNTED}",
    rf"(?:vol|disk|dir|box|tray|chunk|shard|data){_COUNTED}",
    rf"(?:slide|wsi|block|tma|roi|fov|pos|tile|patch|crop|img|image|photo){_COUNTED}",
    rf"(?:core|spot|area|region|field|view|section){_COUNTED}",
    r"slides|wsis?|scans|images|photos|tiles|patches|annotated",
    r"raw|originals?|augmented|(?:(?:stain|colou?r|un)[-_ ]?)?normali[sz]ed",
    r"(?:19|20)\d\d(?:[-_.]?[01]\d(?:[-_.]?[0-3]\d)?)?",  # 2021-03-04
    r"[0-3]\d[-_.][0-3]\d[-_.]20\d\d",
)
_OBJECTIVES_AND_SIZES = {4, 5, 10, 20, 40, 50, 60, 63, 100, 200, 400, 1000}
_OBJECTIVES_AND_SIZES |= {32, 64, 96, 128, 224, 256, 299, 384, 512, 1024, 2048}
_SPLIT = _compile_alternatives(
    r"(?:.*[-_ ])?(?:train(?:ing)?|test(?:ing)?|val|valid|validation|holdout)"
    r"(?:[-_ ]?(?:set|data|dataset|split|images|imgs|slides|\d+))?",
    r"(?:fold|split)[-_ ]?\d+",
)
_CLASS_WORD = _compile_alternatives(
    r"normal(?!i[sz])|benign|malign|tumou?r|cancer|oma\b|adenosis|invasi|situ|metasta|healthy",
    r"ductal|lobular|positive|negative|grade|class|\b(?:dcis|idc|ilc|adh|udh)\b",
)
_DIAGNOSIS = _compile_alternatives(
    r"(?:non[-_ ]?)?(?:normal|benign|malignant|tumou?r|cancer|healthy)"
)


def is_class_word(name: str) -> bool:
    return bool(find_bach_class(name) or _CLASS_WORD.search(name.replace("_", " ")))


def is_diagnosis(name: str) -> bool:
    """Whether the whole name is a class, unlike `Leeds_Cancer_Center`."""
    return bool(find_bach_class(name) or _DIAGNOSIS.fullmatch(name))


def is_split(name: str) -> bool:
    return bool(_SPLIT.fullmatch(name))


def is_named_case(name: str) -> bool:
    name = _LEADING_DATE.sub("", name)
    return bool(_NUMBERED_CASE.fullmatch(name) or _WORDED_CASE.fullmatch(name))


def is_named_person(name: str) -> bool:
    return is_named_case(name) and "case" not in parse_case_ids(name)[0].casefold()


def are_not_classes(names: Collection[str]) -> bool:
    """Whether sibling directories are named as cases or acquisitions. Codes could be classes."""
    if any(map(is_class_word, names)):
        return False
    if are_acquisitions(names):
        return True
    if not all(map(is_named_case, names)):
        return False
    # `p53_mutant` and `p53_wildtype` share what would be the patient id, so it is a protein.
    ids = {parse_case_ids(name)[-1].casefold() for name in names}
    return not (len(names) > 1 and len(ids) == 1 and re.fullmatch(r"p\d+", ids.pop()))


def are_not_patients(names: Collection[str]) -> bool:
    """Whether sibling directories are clearly something else, such as subtypes or batches."""
    if len(names) == 1 or are_acquisitions(names):
        return True
    return any(is_class_word(n) or is_split(n) or _CATEGORY.fullmatch(n) for n in names)


def are_acquisitions(names: Collection[str]) -> bool:
    """Whether sibling directories are magnifications, sizes, sites, batches or dates."""
    if all(name.isdecimal() and int(name) in _OBJECTIVES_AND_SIZES for name in names):
        return max(map(int, names), default=0) >= 20
    return all(_ACQUISITION.fullmatch(name) for name in names)


def find_magnifications(paths: Iterable[str]) -> list[float]:
    numbers = {match[1] or match[2] for path in paths for match in _MAGNIFICATION.finditer(path)}
    return sorted(number for number in map(float, numbers) if number in _OBJECTIVES_AND_SIZES)


def parse_case_ids(name: str) -> tuple[str, ...]:
    """Return the candidate ids in `name`, shortest first: `S21`, `S21-4410`, `S21-4410-2`."""
    name = _DATE_OR_MAGNIFICATION.sub("", _LEADING_DATE.sub("", name))
    numbered = _NUMBERED_CASE.fullmatch(name)
    worded = _WORDED_CASE.fullmatch(_PART_OF_CASE.sub("", name)) or _WORDED_CASE.fullmatch(name)
    if worded and not numbered:
        prefix, suffix = worded.groups()
        words = re.finditer(r"[^-_. ]+", suffix)
        return tuple(prefix + suffix[: word.end()] for word in words) or (prefix,)
    if match := numbered or _CODE.fullmatch(name):
        return tuple(match[1][: number.end()] for number in re.finditer(r"\d+", match[1]))
    return ()


def map_to_cases(names: Collection[str]) -> dict[str, str]:
    """Return the case id of each sibling directory, or {} unless all of them are clearly cases.

    The ids are as short as possible, because merging two people is safer than splitting one:
    `patient3_left`, `patient3_002` and `patient3_20210304` all give `patient3`.
    """
    worded = [name for name in names if not name.isdecimal()]  # a case may be number 40 or 2019
    patterns = (_SPLIT, _ACQUISITION, _CATEGORY)
    if are_acquisitions(names) or any(p.fullmatch(name) for p in patterns for name in worded):
        return {}
    candidates = {name: parse_case_ids(name) for name in names}
    if not candidates or not all(candidates.values()):
        return {}

    cases = {name: ids[0] for name, ids in candidates.items()}
    for length in range(2, max(map(len, candidates.values())) + 1):
        longer_cases = {name: ids[:length][-1] for name, ids in candidates.items()}
        if not _are_prefixes(set(cases.values()), set(longer_cases.values())):
            break
        cases = longer_cases
    min_count = 2 if all(map(is_named_case, names)) else _MIN_CODE_COUNT
    return cases if len(set(cases.values())) >= min_count else {}


def _are_prefixes(ids: set[str], longer_ids: set[str]) -> bool:
    """Whether `ids` are only prefixes of the true ids, like the year in `S21-4410`."""
    if len(ids) == 1 or all(_YEAR.fullmatch(x) and not is_named_person(x) for x in ids):
        return True
    if any(re.fullmatch(rf"(?i){_CASE_PREFIX}\d+", x) for x in ids):
        return False
    if not all(re.fullmatch(r"\D*\d\d", x) for x in ids):
        return False
    # Slide numbers restart for each patient and therefore repeat. Serial numbers do not.
    serial_numbers = set(re.findall(r"(?m)\d{3,}$", "\n".join(longer_ids)))
    return 2 * len(serial_numbers) > len(longer_ids)
