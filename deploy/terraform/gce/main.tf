# Prepares Compute Engine for node-authorizer. This file finds out what it can from the control-plane VMs, and hands it
# to server/ and nodes/, which make the resources.

terraform {
  required_version = ">= 1.9"

  required_providers {
    google = {
      source  = "hashicorp/google"
      version = "~> 7.0"
    }
  }
}

data "google_compute_instance" "control_plane" {
  for_each = toset([for instance in var.control_plane_instances : instance if var.control_plane_details == null])

  project = var.project
  zone    = split("/", each.key)[0]
  name    = split("/", each.key)[1]

  lifecycle {
    postcondition {
      condition = anytrue([
        for scope in flatten([for account in self.service_account : tolist(account.scopes)]) :
        contains(["cloud-platform", "compute", "compute.readonly"], basename(scope))
      ])
      error_message = "The server could not call the Compute API from ${each.key}. Stop the VM, and give it a service account with the access scope compute.readonly, compute or cloud-platform."
    }

    postcondition {
      condition     = anytrue([for nic in self.network_interface : endswith(nic.network, local.network_suffix)])
      error_message = "${each.key} has no interface in the network ${coalesce(var.network, "that was asked for")}."
    }
  }
}

locals {
  # The hash keeps two clusters apart when their names differ only in what was cut off or replaced.
  slug = trim(substr(replace(lower(var.cluster_name), "/[^a-z0-9]+/", "-"), 0, 18), "-")
  name = join("-", compact(["join", local.slug, substr(sha256(var.cluster_name), 0, 8)]))

  region = replace(split("/", var.control_plane_instances[0])[0], "/-[a-z]+$/", "")

  # Every network's URL ends with the empty string, so by default each VM's first interface is chosen.
  network_suffix = var.network == null ? "" : "/${var.network}"
  nics = {
    for key, vm in data.google_compute_instance.control_plane :
    key => [for nic in vm.network_interface : nic if endswith(nic.network, local.network_suffix)][0]
  }

  control_plane = var.control_plane_details != null ? var.control_plane_details : tomap({
    for key, vm in data.google_compute_instance.control_plane : key => {
      address         = local.nics[key].network_ip
      subnetwork      = regex("projects/[^/]+/regions/.+$", local.nics[key].subnetwork)
      service_account = vm.service_account[0].email
      public_ip       = length(local.nics[key].access_config) > 0
    }
  })
  control_plane_accounts   = toset([for vm in local.control_plane : vm.service_account])
  control_plane_subnetwork = values(local.control_plane)[0].subnetwork

  # Looking a VM up copies its metadata into the state, and a control plane's user data or start-up script can hold the
  # CA's key. So the look-up is accepted only if every key is one that is known to hold no secret.
  harmless_metadata = [
    "block-project-ssh-keys", "created-by", "enable-guest-attributes", "enable-osconfig", "enable-oslogin",
    "enable-oslogin-2fa", "google-logging-enabled", "google-monitoring-enabled", "instance-template",
    "serial-port-enable", "serial-port-logging-enable", "ssh-keys", "VmDnsSetting",
  ]
  other_metadata = setsubtract(
    flatten([for vm in data.google_compute_instance.control_plane : keys(coalesce(vm.metadata, {}))]),
    local.harmless_metadata,
  )

  network = regex("projects/[^/]+/global/networks/.+$", data.google_compute_subnetwork.cluster.network)

  # With Shared VPC this is the host project, which holds the firewall rules and DNS zones.
  network_project = split("/", local.network)[1]
}

data "google_compute_subnetwork" "cluster" {
  project = split("/", local.control_plane_subnetwork)[1]
  region  = local.region
  name    = basename(local.control_plane_subnetwork)

  lifecycle {
    # A plan that fails writes no state.
    precondition {
      condition     = length(local.other_metadata) == 0
      error_message = <<-EOT
        The control plane's metadata (${join(", ", local.other_metadata)}) may hold secrets, and looking the VMs up would copy it into the state. Add this to the module call, so that no look-up is needed:

          control_plane_details = {
            ${join("\n    ", [for key, vm in local.control_plane : "${jsonencode(key)} = ${jsonencode(vm)}"])}
          }
      EOT
    }

    precondition {
      condition     = !contains(local.control_plane_accounts, var.service_account)
      error_message = "service_account is the control plane's own account. Give the nodes another, or they would have the server's permissions, and the firewall could not tell the two apart."
    }

    precondition {
      condition     = length(setintersection(local.control_plane_accounts, var.worker_service_accounts)) == 0
      error_message = "worker_service_accounts has the control plane's own account, which would open etcd to the nodes. Leave it out. Workers with that account can be reached on the same ports as the control plane."
    }
  }
}

module "server" {
  source = "./server"

  name            = local.name
  server_name     = var.server_name
  project         = var.project
  region          = local.region
  network         = local.network
  network_project = local.network_project
  subnetwork      = local.control_plane_subnetwork

  instances       = local.control_plane
  instance_groups = var.control_plane_instance_groups

  control_plane_accounts = local.control_plane_accounts
  node_account           = module.nodes.service_account

  create_dns_record = var.create_dns_record
  dns_zone          = var.dns_zone
}

module "nodes" {
  source = "./nodes"

  name            = local.name
  project         = var.project
  region          = local.region
  network         = local.network
  network_project = local.network_project
  dns_record      = module.server.record_name

  service_account        = var.service_account
  create_service_account = var.create_service_account

  control_plane_accounts    = local.control_plane_accounts
  worker_accounts           = setsubtract(var.worker_service_accounts, [var.service_account])
  api_server_port           = var.api_server_port
  extra_control_plane_ports = var.extra_control_plane_ports
  pod_cidrs                 = var.pod_cidrs

  pool = var.user_data == null ? null : {
    name           = coalesce(var.pool_name, "${local.name}-workers")
    user_data      = var.user_data
    image          = var.node_image
    machine_type   = var.machine_type
    zone           = var.zone
    subnetwork     = coalesce(var.subnetwork, local.control_plane_subnetwork)
    initial_size   = var.initial_size
    disk_size      = var.disk_size
    disk_type      = var.disk_type
    secure_boot    = var.secure_boot
    can_ip_forward = var.can_ip_forward
    network_tags   = var.network_tags
    labels         = var.labels

    # A control plane with external addresses is probably in a subnetwork with no Cloud NAT, where nodes need them too.
    public_ip = coalesce(var.public_ip, var.subnetwork == null && alltrue([for vm in local.control_plane : vm.public_ip]))
  }
}
