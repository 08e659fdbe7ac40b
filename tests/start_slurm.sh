#!/usr/bin/env bash
# Starts a one-node Slurm cluster on loopback, for `pytest -m slurm`. Run it as root on a disposable Debian machine:
#   apt-get install slurmctld slurmd slurm-client munge
#   export SLURM_CONF=$(tests/start_slurm.sh /tmp/slurm)
# To stop it: kill $(cat /tmp/slurm/*.pid)
# Jobs are not requeued by default, as on many clusters, and the node declares 8 CPUs whatever it has.
set -euo pipefail
directory=$1
mkdir -p "$directory"/{state,spool}
[ -f "$directory/munge.key" ] || mungekey --create --keyfile "$directory/munge.key"
cat > "$directory/slurm.conf" <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$directory/munge.socket,cred_expire=10
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ReturnToService=2
KillWait=10
JobRequeue=0
SlurmdParameters=config_overrides
StateSaveLocation=$directory/state
SlurmdSpoolDir=$directory/spool
SlurmctldPidFile=$directory/slurmctld.pid
SlurmdPidFile=$directory/slurmd.pid
SlurmctldLogFile=$directory/slurmctld.log
SlurmdLogFile=$directory/slurmd.log
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=8 RealMemory=8192
PartitionName=test Nodes=ALL Default=YES State=UP
CONF
export SLURM_CONF=$directory/slurm.conf
{
  munged --force --key-file "$directory/munge.key" --socket "$directory/munge.socket" --pid-file "$directory/munged.pid" \
    --log-file "$directory/munged.log" --seed-file "$directory/munged.seed"
  slurmctld
  slurmd
  for _ in $(seq 30); do
    sinfo --noheader --format=%t | grep -qx idle && break
    sleep 1
  done
  sinfo
} >&2
echo "$SLURM_CONF"
