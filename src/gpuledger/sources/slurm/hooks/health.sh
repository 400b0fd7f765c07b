#!/bin/sh
# Slurm's HealthCheckProgram, prolog and epilog in one: checks this node, and drains it if it is critical.

# Slurm gives its scripts no PATH, and this one needs scontrol.
export PATH=@PATH@

case $SLURM_SCRIPT_CONTEXT in
prolog_slurmd) hook=prolog ;;
epilog_slurmd) hook=epilog ;;
*) hook=check ;;
esac

# Slurm drains a node whose prolog or epilog fails. Only a critical verdict exits with 2, so nothing else can do that:
# not a warning, not a mistake in the settings, and not a gpuledger that is missing or is being upgraded.
@PYTHON@ -I -m gpuledger health --slurm "$hook" "$@"
[ $? -ne 2 ]
