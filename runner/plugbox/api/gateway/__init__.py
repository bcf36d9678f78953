"""HarnessRouter's runner protocol, as a translation layer over the library. `?identifier=` names the session."""
