# Shared by the scripts that set a machine up. Source it from the repository's root.
tools=${PLUGBOX_TEST_TOOLS:-$PWD/.tools}

# What scripts/engine and scripts/offline-inputs need for Docker.
engine_packages=(docker.io iptables iproute2 debootstrap dpkg-dev)

install_debian_packages() {
  [[ $(dpkg-query --show --showformat '${db:Status-Status}\n' "$@" 2>&1 | sort -u) != installed ]] || return 0
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@" >/dev/null
}

engine_supervisor() { cat "$tools/engine/supervisor" 2>/dev/null || true; }
earlier_engine=$(engine_supervisor)

# Stops the engine that scripts/prepare-docker started for this script, and no other.
stop_own_engine() {
  local now
  now=$(engine_supervisor)
  [[ -z $now || $now == "$earlier_engine" ]] || kill "$now" || true
}
