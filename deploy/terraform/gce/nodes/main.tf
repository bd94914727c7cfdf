# What the nodes need: an identity for a rule to match, a firewall, and optionally a pool that launches them.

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
  # Taking the email from the resource makes everything that names the account wait until it exists.
  service_account = var.create_service_account ? google_service_account.nodes[0].email : var.service_account

  # What nodes may reach on the control plane. It is a list of ports, and not all traffic, to keep etcd closed.
  control_plane_ports = {
    tcp = [
      var.api_server_port,
      10250, # The kubelet, for metrics-server
      53,    # CoreDNS, with a CNI that has no tunnel
      179,   # BGP
      4240,  # Cilium's health checks
      5473,  # Calico's Typha
    ]
    udp = [
      53,
      4789,          # VXLAN, for Calico
      8472,          # VXLAN, for Cilium and Flannel
      6081,          # Geneve
      "51820-51821", # WireGuard, for Calico and Flannel
      51871,         # WireGuard, for Cilium
    ]
  }

  pod_cidrs = length(var.pod_cidrs) > 0 ? var.pod_cidrs : null

  # Google adds five characters, and a VM's name may have 63.
  base_instance_name = var.pool == null ? null : replace(substr(var.pool.name, 0, 58), "/-+$/", "")
}

# Identity

resource "google_service_account" "nodes" {
  count = var.create_service_account ? 1 : 0

  project     = var.project
  account_id  = split("@", var.service_account)[0]
  description = "Identifies Kubernetes nodes to node-authorizer"
}

# Firewall. Rules go by service account, since attaching one takes a permission of its own and setting a network tag
# does not. A network allows all egress unless a rule denies it.

# Pods listen on any port, and the API server calls kubelets and webhooks, so the cluster's machines may send anything.
resource "google_compute_firewall" "nodes" {
  project     = var.network_project
  network     = var.network
  name        = "${var.name}-nodes"
  description = "Kubernetes nodes, from other machines of the cluster"

  source_service_accounts = setunion([local.service_account], var.control_plane_accounts)
  source_ranges           = local.pod_cidrs
  target_service_accounts = [local.service_account]

  allow {
    protocol = "all"
  }
}

resource "google_compute_firewall" "workers" {
  for_each = {
    for direction, ends in {
      from = { sources = var.worker_accounts, targets = toset([local.service_account]) }
      to   = { sources = toset([local.service_account]), targets = var.worker_accounts }
    } : direction => ends if length(var.worker_accounts) > 0
  }

  project     = var.network_project
  network     = var.network
  name        = "${var.name}-${each.key}-workers"
  description = "Kubernetes nodes, ${each.key} the cluster's other workers"

  source_service_accounts = each.value.sources
  source_ranges           = local.pod_cidrs
  target_service_accounts = each.value.targets

  allow {
    protocol = "all"
  }
}

resource "google_compute_firewall" "control_plane" {
  project     = var.network_project
  network     = var.network
  name        = "${var.name}-control-plane"
  description = "The API server and the CNI, from Kubernetes nodes"

  source_service_accounts = [local.service_account]
  source_ranges           = local.pod_cidrs
  target_service_accounts = var.control_plane_accounts

  dynamic "allow" {
    for_each = local.control_plane_ports

    content {
      protocol = allow.key
      ports = concat(allow.value, [
        for range in var.extra_control_plane_ports :
        join("-", distinct([range.from, range.to])) if range.protocol == allow.key
      ])
    }
  }

  allow {
    protocol = "ipip"
  }

  allow {
    protocol = "icmp"
  }
}

# Pool

resource "google_compute_instance_template" "nodes" {
  count = var.pool == null ? 0 : 1

  project        = var.project
  region         = var.region
  name_prefix    = "${var.name}-"
  machine_type   = var.pool.machine_type
  can_ip_forward = var.pool.can_ip_forward
  labels         = var.pool.labels
  metadata       = { user-data = var.pool.user_data }

  # The cloud controller aims a Service's firewall rule at a tag that each node's name starts with. If one node has no
  # such tag, it updates the rule of no Service.
  tags = setunion([local.base_instance_name], var.pool.network_tags)

  disk {
    boot         = true
    source_image = var.pool.image
    disk_size_gb = var.pool.disk_size
    disk_type    = var.pool.disk_type
    labels       = var.pool.labels
  }

  network_interface {
    network    = var.network
    subnetwork = var.pool.subnetwork

    dynamic "access_config" {
      for_each = var.pool.public_ip ? [true] : []

      content {}
    }
  }

  # The scope grants nothing by itself. It leaves access to the account's roles, such as one for a registry.
  service_account {
    email  = local.service_account
    scopes = ["cloud-platform"]
  }

  shielded_instance_config {
    enable_secure_boot          = var.pool.secure_boot
    enable_vtpm                 = true
    enable_integrity_monitoring = true
  }

  lifecycle {
    # A template cannot be edited, nor deleted while the group uses it.
    create_before_destroy = true
  }
}

resource "google_compute_region_instance_group_manager" "nodes" {
  count = var.pool == null ? 0 : 1

  project                   = var.project
  region                    = var.region
  name                      = var.pool.name
  target_size               = var.pool.initial_size
  distribution_policy_zones = var.pool.zone == null ? null : [var.pool.zone]
  base_instance_name        = local.base_instance_name

  version {
    instance_template = google_compute_instance_template.nodes[0].self_link_unique
  }

  # A new image or user data reaches only the VMs that are made later, and no node is deleted to even out the zones.
  update_policy {
    type                         = "OPPORTUNISTIC"
    instance_redistribution_type = "NONE"
    minimal_action               = "REPLACE"

    # These apply to an update that you start yourself. The surge may not be less than the number of zones.
    max_surge_fixed       = 3
    max_unavailable_fixed = 0
  }

  # The first nodes call the server as soon as they boot. If its name did not exist yet, their resolver could remember
  # that for minutes.
  depends_on = [var.dns_record]

  lifecycle {
    # Once the pool exists, its size belongs to an autoscaler or an operator. A change of zones would replace the group,
    # and every node with it, so it is refused below.
    ignore_changes = [target_size, distribution_policy_zones]

    postcondition {
      condition     = var.pool.zone == null ? true : self.distribution_policy_zones == toset([var.pool.zone])
      error_message = "The pool exists in other zones, and moving it would replace every node at once. If you want that, change pool_name too."
    }
  }
}
