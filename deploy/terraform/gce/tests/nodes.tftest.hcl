# The nodes' identity, firewall and pool.

mock_provider "google" {
  mock_resource "google_service_account" {
    defaults = {
      email = "workers@acme.iam.gserviceaccount.com"
    }
  }
}

variables {
  name                      = "join-prod"
  project                   = "acme"
  region                    = "europe-west1"
  network                   = "projects/host/global/networks/shared"
  network_project           = "host"
  control_plane_accounts    = ["control-plane@acme.iam.gserviceaccount.com"]
  service_account           = "workers@acme.iam.gserviceaccount.com"
  create_service_account    = true
  dns_record                = null
  worker_accounts           = []
  api_server_port           = 443
  extra_control_plane_ports = [{ protocol = "tcp", from = 9100, to = 9100 }]
  pod_cidrs                 = []
  pool = {
    name           = "workers"
    user_data      = "#cloud-config"
    image          = "projects/acme/global/images/node"
    machine_type   = "e2-standard-2"
    zone           = "europe-west1-b"
    subnetwork     = "projects/host/regions/europe-west1/subnetworks/prod"
    public_ip      = false
    initial_size   = 2
    disk_size      = 50
    disk_type      = "pd-balanced"
    secure_boot    = true
    can_ip_forward = false
    network_tags   = []
    labels         = {}
  }
}

run "makes_a_hardened_pool" {
  module {
    source = "./nodes"
  }

  assert {
    condition     = alltrue(values(google_compute_instance_template.nodes[0].shielded_instance_config[0]))
    error_message = "The VMs must be Shielded VMs."
  }

  assert {
    condition     = google_compute_instance_template.nodes[0].metadata["user-data"] == "#cloud-config" && google_compute_instance_template.nodes[0].service_account[0].email == var.service_account
    error_message = "The VMs must have the user data and the nodes' account."
  }

  assert {
    condition     = length(google_compute_instance_template.nodes[0].network_interface[0].access_config) == 0
    error_message = "The VMs must have no external address."
  }

  assert {
    condition     = google_compute_instance_template.nodes[0].tags == toset([google_compute_region_instance_group_manager.nodes[0].base_instance_name])
    error_message = "The VMs must have a network tag that their names start with."
  }

  assert {
    condition     = google_compute_region_instance_group_manager.nodes[0].update_policy[0].type == "OPPORTUNISTIC" && google_compute_region_instance_group_manager.nodes[0].update_policy[0].instance_redistribution_type == "NONE"
    error_message = "The group must not replace running nodes by itself."
  }

  assert {
    condition = { for allow in google_compute_firewall.control_plane.allow : allow.protocol => join(",", allow.ports) if allow.protocol == "tcp" } == {
      tcp = "443,10250,53,179,4240,5473,9100"
    } && !contains(google_compute_firewall.control_plane.allow[*].protocol, "all")
    error_message = "Nodes must reach the API server, and not etcd."
  }

  assert {
    condition     = google_compute_firewall.nodes.target_service_accounts == toset([var.service_account]) && length(google_compute_firewall.nodes.source_service_accounts) == 2 && google_compute_firewall.nodes.source_ranges == null
    error_message = "Nodes must be open to the cluster alone."
  }
}

run "keeps_its_size_on_a_later_apply" {
  command = plan

  module {
    source = "./nodes"
  }

  variables {
    pool = {
      name           = "workers"
      user_data      = "#cloud-config"
      image          = "projects/acme/global/images/node"
      machine_type   = "e2-standard-2"
      zone           = "europe-west1-b"
      subnetwork     = "projects/host/regions/europe-west1/subnetworks/prod"
      public_ip      = false
      initial_size   = 9
      disk_size      = 50
      disk_type      = "pd-balanced"
      secure_boot    = true
      can_ip_forward = false
      network_tags   = []
      labels         = {}
    }
  }

  assert {
    condition     = google_compute_region_instance_group_manager.nodes[0].target_size == 2
    error_message = "An apply must not resize the pool."
  }
}

run "refuses_to_move_the_pool" {
  command = plan

  module {
    source = "./nodes"
  }

  variables {
    pool = {
      name           = "workers"
      user_data      = "#cloud-config"
      image          = "projects/acme/global/images/node"
      machine_type   = "e2-standard-2"
      zone           = "europe-west1-c"
      subnetwork     = "projects/host/regions/europe-west1/subnetworks/prod"
      public_ip      = false
      initial_size   = 2
      disk_size      = 50
      disk_type      = "pd-balanced"
      secure_boot    = true
      can_ip_forward = false
      network_tags   = []
      labels         = {}
    }
  }

  expect_failures = [google_compute_region_instance_group_manager.nodes]
}

run "uses_an_existing_account" {
  command = plan

  module {
    source = "./nodes"
  }

  variables {
    create_service_account = false
  }

  assert {
    condition     = length(google_service_account.nodes) == 0 && output.service_account == var.service_account
    error_message = "No account may be made."
  }
}

run "lets_traffic_pass_to_and_from_existing_workers" {
  command = plan

  module {
    source = "./nodes"
  }

  variables {
    worker_accounts = ["old@acme.iam.gserviceaccount.com"]
  }

  assert {
    condition = { for key, rule in google_compute_firewall.workers : key => [one(rule.source_service_accounts), one(rule.target_service_accounts)] } == {
      from = ["old@acme.iam.gserviceaccount.com", var.service_account]
      to   = [var.service_account, "old@acme.iam.gserviceaccount.com"]
    }
    error_message = "There must be a rule for each direction."
  }
}
