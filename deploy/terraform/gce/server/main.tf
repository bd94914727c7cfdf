# What the server needs: permission to look VMs up, an open port, and one name for all of its replicas.

terraform {
  required_version = ">= 1.9"

  required_providers {
    google = {
      source  = "hashicorp/google"
      version = "~> 7.0"
    }
  }
}

locals {
  port = 10443

  # Google's health checks come from these ranges.
  health_check_ranges = ["35.191.0.0/16", "130.211.0.0/22"]

  has_balancer = !can(cidrhost("${var.server_name}/32", 0))
  has_record   = local.has_balancer && var.create_dns_record
  dns_name     = "${lower(var.server_name)}."

  # The backends are endpoint groups, because a VM can be in only one load-balanced instance group, and the API server's
  # balancer has usually taken that. An endpoint group covers one zone and one subnetwork.
  endpoints = {
    for key, vm in var.instances : key => merge(vm, {
      zone  = split("/", key)[0]
      name  = split("/", key)[1]
      group = "${split("/", key)[0]}/${basename(vm.subnetwork)}"
    }) if local.has_balancer && length(var.instance_groups) == 0
  }
  endpoint_groups = { for endpoint in local.endpoints : endpoint.group => endpoint... }
}

# Permissions

resource "google_project_iam_custom_role" "server" {
  project     = var.project
  role_id     = replace(var.name, "-", "_")
  title       = "node-authorizer (${var.name})"
  description = "Lets node-authorizer look up the VMs that ask to join"
  permissions = [
    "compute.instances.get",
    "compute.instances.listReferrers",
    "compute.instanceGroupManagers.get",
  ]
}

resource "google_project_iam_member" "server" {
  for_each = var.control_plane_accounts

  project = var.project
  role    = google_project_iam_custom_role.server.name
  member  = "serviceAccount:${each.key}"
}

# Firewall

resource "google_compute_firewall" "server" {
  project     = var.network_project
  network     = var.network
  name        = "${var.name}-server"
  description = "node-authorizer, from nodes and health checks"

  # Traffic is allowed if it comes from either kind of source.
  source_service_accounts = [var.node_account]
  source_ranges           = local.has_balancer ? local.health_check_ranges : null
  target_service_accounts = var.control_plane_accounts

  allow {
    protocol = "tcp"
    ports    = [local.port]
  }
}

# Balancer

resource "google_compute_network_endpoint_group" "control_plane" {
  for_each = local.endpoint_groups

  project               = var.project
  zone                  = each.value[0].zone
  name                  = "${var.name}-${substr(sha256(each.key), 0, 8)}"
  network               = var.network
  subnetwork            = each.value[0].subnetwork
  network_endpoint_type = "GCE_VM_IP"

  lifecycle {
    # A group cannot be deleted while it is a backend, and this makes the backend service drop it first.
    create_before_destroy = true
  }
}

resource "google_compute_network_endpoint" "control_plane" {
  for_each = local.endpoints

  project                = var.project
  zone                   = each.value.zone
  network_endpoint_group = google_compute_network_endpoint_group.control_plane[each.value.group].name
  instance               = each.value.name
  ip_address             = each.value.address
}

resource "google_compute_region_health_check" "server" {
  count = local.has_balancer ? 1 : 0

  project = var.project
  region  = var.region
  name    = var.name

  https_health_check {
    port         = local.port
    request_path = "/readyz"
  }
}

# A passthrough balancer keeps the caller's address, which the server checks, and leaves TLS to the server.
resource "google_compute_region_backend_service" "server" {
  count = local.has_balancer ? 1 : 0

  project               = var.project
  region                = var.region
  name                  = var.name
  network               = var.network
  load_balancing_scheme = "INTERNAL"
  protocol              = "TCP"
  health_checks         = [google_compute_region_health_check.server[0].id]

  dynamic "backend" {
    for_each = concat(var.instance_groups, [for group in google_compute_network_endpoint_group.control_plane : group.id])

    content {
      group          = backend.value
      balancing_mode = "CONNECTION"
    }
  }
}

resource "google_compute_forwarding_rule" "server" {
  count = local.has_balancer ? 1 : 0

  project               = var.project
  region                = var.region
  name                  = var.name
  network               = var.network
  subnetwork            = var.subnetwork
  load_balancing_scheme = "INTERNAL"
  ip_protocol           = "TCP"
  ports                 = [local.port]
  backend_service       = google_compute_region_backend_service.server[0].id

  lifecycle {
    # The address stays as it is if the control plane later moves to another subnetwork.
    ignore_changes = [subnetwork]
  }
}

# DNS

# The zone is for the server's name alone. One for its parent domain would hide that domain's other names.
resource "google_dns_managed_zone" "server" {
  count = local.has_record && var.dns_zone == null ? 1 : 0

  project     = var.network_project
  name        = var.name
  dns_name    = local.dns_name
  description = "The name of node-authorizer"
  visibility  = "private"

  private_visibility_config {
    networks {
      network_url = "https://www.googleapis.com/compute/v1/${var.network}"
    }
  }
}

data "google_dns_managed_zone" "existing" {
  count = local.has_record && var.dns_zone != null ? 1 : 0

  project = var.network_project
  name    = var.dns_zone

  lifecycle {
    postcondition {
      condition     = endswith(".${local.dns_name}", ".${self.dns_name}")
      error_message = "${var.server_name} is not in the zone ${trimsuffix(self.dns_name, ".")}. Check server_name and dns_zone."
    }
  }
}

resource "google_dns_record_set" "server" {
  count = local.has_record ? 1 : 0

  project      = var.network_project
  managed_zone = one(concat(google_dns_managed_zone.server[*].name, data.google_dns_managed_zone.existing[*].name))
  name         = local.dns_name
  type         = "A"
  ttl          = 60
  rrdatas      = [google_compute_forwarding_rule.server[0].ip_address]
}
