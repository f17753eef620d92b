#!/usr/bin/env bash
# Runs a one-node Slurm on loopback until SIGTERM, with all its files in FOLDER. It needs root and Debian's slurm-wlm.
#   tests/slurm.sh FOLDER CONTROLLER_PORT NODE_PORT
set -euo pipefail
cd "$1"
mkdir state spool
host="$(hostname -s)"
cat > slurm.conf <<END
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=$2
SlurmdPort=$3
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/munge
AuthInfo=socket=$PWD/munge.socket,cred_expire=5
SlurmUser=root
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/controller.pid
SlurmdPidFile=$PWD/node.pid
SlurmctldLogFile=$PWD/controller.log
SlurmdLogFile=$PWD/node.log
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=30
GresTypes=gpu
NodeName=$host NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
END
# Slurm counts a GPU only if it has a device file.
for index in 0 1 2 3; do mknod "gpu$index" c 1 3; done
echo "Name=gpu File=$PWD/gpu[0-3]" > gres.conf
export SLURM_CONF="$PWD/slurm.conf"
mungekey --create --keyfile=munge.key
trap 'kill $(jobs -p); wait' EXIT
munged --foreground --force --key-file=munge.key --socket="$PWD/munge.socket" --pid-file="$PWD/munge.pid" \
  --seed-file="$PWD/munge.seed" &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D &
slurmd -D &
wait
