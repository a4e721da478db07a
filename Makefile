# Each target sets up what it needs: Debian packages (through sudo), and a virtual environment in .venv.

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)

FIRMWARE_PACKAGES := arduino-core-avr avr-libc gcc gcc-arm-none-eabi gcc-avr libc6-dev libelf-dev \
  libnewlib-arm-none-eabi libsimavr-dev qemu-system-arm util-linux
TEST_PACKAGES := $(FIRMWARE_PACKAGES) chromium cmake git libfaketime libmodbus-dev mosquitto mosquitto-clients \
  nats-server postgresql
DISK_PACKAGES := e2fsprogs gcc libc6-dev mount util-linux
MESH_PACKAGES := iproute2 nats-server nftables
CONTAINER_PACKAGES := mmdebstrap qemu-user systemd-container

# With no RIG, all are run.
DISK_RIGS := $(filter power full-disk models mesh drains package,$(or $(RIG),power))
FIRMWARE_RIGS := $(filter firmware noise package,$(or $(RIG),firmware))
MESH_RIGS := $(filter mesh package,$(or $(RIG),mesh))
DRAIN_RIGS := $(filter drains,$(or $(RIG),drains))
PACKAGE_RIGS := $(filter package,$(or $(RIG),package))

# Debian starts a NATS service, which no gateway uses. It is turned off only if it was installed here.
# It would also make and start a PostgreSQL cluster, but for this file, which is there only during the installation.
NO_CLUSTER := /etc/postgresql-common/createcluster.d/edge-gateway.conf
define install_packages
	@missing=""; for package in $(1); do \
	  dpkg-query --show --showformat='$${Status}' $$package 2>/dev/null | grep -q ' installed' || missing="$$missing $$package"; \
	done; \
	case "$$missing" in *postgresql*) \
	  trap '$(AS_ROOT) rm -f $(NO_CLUSTER)' EXIT; \
	  echo 'create_main_cluster = false' | $(AS_ROOT) install -D -m 644 /dev/stdin $(NO_CLUSTER);; \
	esac; \
	[ -z "$$missing" ] || { echo "Installing$$missing"; $(AS_ROOT) apt-get update -qq && \
	  $(AS_ROOT) env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $$missing; } || exit; \
	case "$$missing" in *nats-server*) \
	  [ ! -d /run/systemd/system ] || $(AS_ROOT) systemctl disable --now --quiet nats-server.service;; \
	esac
endef

.PHONY: demo deb lintian test lint hil bench fuzz pins clean

demo: .venv/.runtime
	$(call install_packages,$(if $(findstring --peers,$(ARGS)),nats-server))
	$(BIN)/gateway demo $(ARGS)

# Into dist, for amd64 and arm64: make deb ARGS='--for ubuntu24.04 --arch arm64'
deb: .venv/.dev
	$(BIN)/python packaging/deb.py $(ARGS)

# Some minutes for each package in dist.
lintian:
	$(call install_packages,lintian)
	lintian --fail-on error dist/*.deb

test: .venv/.dev
	$(call install_packages,$(TEST_PACKAGES))
	$(BIN)/pytest -q -n 3 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# All the rigs, or one: make hil RIG=firmware ARGS='--board uno'
hil: .venv/.dev
	$(call install_packages,$(if $(DISK_RIGS),$(DISK_PACKAGES)) $(if $(FIRMWARE_RIGS),$(FIRMWARE_PACKAGES)))
	$(call install_packages,$(if $(MESH_RIGS),$(MESH_PACKAGES)) $(if $(DRAIN_RIGS),mosquitto postgresql))
	$(call install_packages,$(if $(PACKAGE_RIGS),$(CONTAINER_PACKAGES)))
	$(if $(DISK_RIGS),$(AS_ROOT)) $(BIN)/python -B -m hil $(RIG) $(ARGS)

bench: .venv/.dev
	$(call install_packages,mosquitto gcc libc6-dev)
	$(BIN)/python -m hil.bench $(ARGS)

# Ten minutes on one parser: make fuzz TARGET=bridge
fuzz: .venv/.dev
	$(PIP) atheris
	$(BIN)/python -m hil.fuzz $(or $(TARGET),mqtt) $(ARGS)

# After a change to pyproject.toml. To move to newer versions too: make pins ARGS=--upgrade
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-annotate --custom-compile-command "make pins"
pins: .venv/.dev
	$(COMPILE) $(ARGS) pyproject.toml -o requirements.txt
	$(COMPILE) $(ARGS) pyproject.toml --extra dev -c requirements.txt -o requirements-dev.txt
	$(COMPILE) $(ARGS) pyproject.toml --extra train -c requirements-dev.txt --generate-hashes -o packaging/requirements.txt

clean:
	rm -rf .venv build dist firmware-junit.xml .mypy_cache .pytest_cache .ruff_cache

.venv/pyvenv.cfg:
	$(call install_packages,$(shell $(PYTHON) -c 'import ensurepip' 2>/dev/null || echo python3-venv ca-certificates))
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=…")'
	$(PYTHON) -m venv .venv

.venv/.runtime: .venv/pyvenv.cfg pyproject.toml requirements.txt
	$(PIP) -r requirements.txt
	$(PIP) --no-deps --editable .
	@touch $@

.venv/.dev: .venv/.runtime requirements-dev.txt
	$(PIP) -r requirements-dev.txt
	@touch $@
