"""The XML with which Chroma describes a propagator: its source, its action and its boundary."""

from __future__ import annotations

import html
import json
import re
from typing import Any

from hpcflow.errors import InputError
from hpcflow.qcd.action import BOUNDARY_FACTORS, Action
from hpcflow.qcd.fields import Propagator
from hpcflow.qcd.io.lime import tags
from hpcflow.qcd.propagator_attributes import attributes_of, facts_from
from hpcflow.qcd.quark_compatibility import Sequential

_SOURCES = {"POINT_SOURCE": "point", "SHELL_SOURCE": "point", "WALL_SOURCE": "wall", "RAND_Z2_WALL_SOURCE": "z2"}
_BOUNDARIES = {(1, 1, 1, BOUNDARY_FACTORS[name]): name for name in ("antiperiodic", "periodic", "open")}


def describe(quark: Propagator) -> str:
    """Chroma's own elements, as far as they can say what the propagator is, and then all its facts in one of ours."""
    body = tags(version=1)
    if quark.action:
        forward = tags(version=9, quarkSpinType="FULL", obsvP="false", FermionAction=_action_xml(quark.action))
        solver = tags(invType="CG_INVERTER", RsdCG=quark.residual, MaxCG=quark.iterations)
        body += tags(ForwardProp=forward + tags(InvertParam=solver))
    if quark.origin:
        kind = next((name for name, ours in _SOURCES.items() if ours == str(quark.source).split()[0]), "UNKNOWN_SOURCE")
        time = tags(j_decay=3, t_source=quark.origin[3])
        source = tags(version=1, SourceType=kind, t_srce=" ".join(map(str, quark.origin))) + time
        body += tags(PropSource=tags(version=6, Source=source) + time)
    facts = html.escape(json.dumps(attributes_of(quark)), quote=False)
    return '<?xml version="1.0"?>' + tags(Propagator=body + tags(Config_info=tags(unknown=""), hpcflow=facts))


def _action_xml(action: Action) -> str:
    xml = tags(FermAct="CLOVER" if any(action.clover) else "WILSON")
    xml += tags(Kappa=action.kappa) if action.kappa else tags(Mass=action.mass)
    spatial, temporal = action.csw if isinstance(action.csw, tuple) else (action.csw, action.csw)
    xi, nu = action.anisotropy or (1, 1)
    is_anisotropic = (xi, nu, spatial) != (1, 1, temporal)
    if any(action.clover):
        xml += tags(clovCoeffR=spatial, clovCoeffT=temporal) if is_anisotropic else tags(clovCoeff=spatial)
    if action.twisted_mass:
        xml += tags(TwistedM=action.twisted_mass)
    xml += tags(AnisoParam=tags(anisoP=str(is_anisotropic).lower(), t_dir=3, xi_0=xi, nu=nu))
    kind = "TWISTED_FERMBC" if action.boundary_twist else "SIMPLE_FERMBC"
    boundary = tags(FermBC=kind, boundary=f"1 1 1 {BOUNDARY_FACTORS[action.time_boundary]}")
    if action.boundary_twist:
        boundary += tags(phases_by_pi=" ".join(str(2 * theta) for theta in action.boundary_twist), phases_dir="0 1 2")
    return xml + tags(FermionBC=boundary)


def facts_in_xml(xml: str) -> dict[str, Any]:
    """Keywords of `Propagator`. What the XML does not say, or says in terms that have no match here, is left out."""
    try:
        # Chroma copies the XML of a field into that of whatever it makes from it, but not this element.
        if (ours := element(xml, "hpcflow")) is not None:
            return facts_from(dict(json.loads(html.unescape(ours))))
        if "<SeqSource>" in xml:  # The source and the action in it are those of other quarks too.
            return {"source": str(Sequential())}
        action = element(element(xml, "ForwardProp") or "", "FermionAction")
        return _source_facts(element(xml, "PropSource") or "") | _action_facts(action or "")
    except (TypeError, ValueError) as error:
        raise InputError(f"the description of its propagator is damaged: {error}") from None


def element(xml: str, name: str) -> str | None:
    """What stands inside the first element of this name, even if the XML around it is ill-formed or cut short."""
    inside, closed, _ = xml.partition(f"<{name}>")[2].partition(f"</{name}>")
    return inside.strip() if closed else None


def _source_facts(xml: str) -> dict[str, Any]:
    if element(xml, "j_decay") not in ("3", None):
        raise InputError(f"its j_decay is {element(xml, 'j_decay')!s:.10}, but time must be the direction 3")
    time, kind = element(xml, "t_source"), _SOURCES.get(element(xml, "SourceType") or "")
    origin = element(xml, "t_srce") or (time and f"0 0 0 {time}")
    if kind == "z2":
        kind = f"z2 seed {'-'.join(re.findall('[0-9]+', element(xml, 'ran_seed') or ''))}"
    return {"origin": tuple(map(int, origin.split())) if origin else None, "source": kind}


def _action_facts(xml: str) -> dict[str, Any]:
    def number(name: str) -> Any:
        return None if (text := element(xml, name)) is None else float(text)

    factors = (element(xml, "boundary") or "").split() if element(xml, "FermBC") == "SIMPLE_FERMBC" else []
    boundary = _BOUNDARIES.get(tuple(map(int, factors)))  # type: ignore[arg-type]
    kind = (element(xml, "FermAct") or "").removeprefix("UNPRECONDITIONED_")
    if boundary is None or kind not in ("WILSON", "CLOVER") or number("TwistedM"):
        return {"time_boundary": boundary}
    is_anisotropic = element(xml, "anisoP") == "true"
    csw = (number("clovCoeffR"), number("clovCoeffT")) if is_anisotropic else number("clovCoeff")
    anisotropy = (number("xi_0"), number("nu")) if is_anisotropic else None
    action = Action(number("Kappa"), number("Mass"), csw if kind == "CLOVER" else 0.0, 0.0, anisotropy, boundary)
    return {"time_boundary": boundary, "action": action}
