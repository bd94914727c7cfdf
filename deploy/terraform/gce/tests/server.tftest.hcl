# The server's permissions, firewall, balancer and name.

mock_provider "google" {
  mock_resource "google_project_iam_custom_role" {
    defaults = {
      name = "projects/acme/roles/join_prod"
    }
  }
}

variables {
  name                   = "join-prod"
  project                = "acme"
  region                 = "europe-west1"
  network                = "projects/host/global/networks/shared"
  network_project        = "host"
  control_plane_accounts = ["control-plane@acme.iam.gserviceaccount.com"]
  server_name            = "join.prod.example"
  subnetwork             = "projects/host/regions/europe-west1/subnetworks/prod"
  instance_groups        = []
  node_account           = "workers@acme.iam.gserviceaccount.com"
  create_dns_record      = true
  dns_zone               = null
  instances = {
    "europe-west1-b/a" = { address = "10.0.1.10", subnetwork = "projects/host/regions/europe-west1/subnetworks/prod" }
    "europe-west1-b/b" = { address = "10.0.1.11", subnetwork = "projects/host/regions/europe-west1/subnetworks/prod" }
    "europe-west1-c/c" = { address = "10.0.1.12", subnetwork = "projects/host/regions/europe-west1/subnetworks/prod" }
  }
}

run "is_private_and_keeps_the_callers_address" {
  command = plan

  module {
    source = "./server"
  }

  assert {
    condition     = google_project_iam_custom_role.server.permissions == toset(["compute.instances.get", "compute.instances.listReferrers", "compute.instanceGroupManagers.get"])
    error_message = "The server must get three permissions."
  }

  assert {
    condition     = google_compute_region_backend_service.server[0].load_balancing_scheme == "INTERNAL" && google_compute_forwarding_rule.server[0].load_balancing_scheme == "INTERNAL"
    error_message = "The balancer must be internal and passthrough."
  }

  assert {
    condition     = length(google_compute_network_endpoint_group.control_plane) == 2 && length(google_compute_network_endpoint.control_plane) == 3
    error_message = "There must be a group for each zone, and an endpoint for each VM."
  }

  assert {
    condition     = google_compute_region_health_check.server[0].https_health_check[0].request_path == "/readyz"
    error_message = "The health check must be HTTPS /readyz."
  }

  assert {
    condition     = google_compute_firewall.server.source_ranges == toset(["35.191.0.0/16", "130.211.0.0/22"]) && one(google_compute_firewall.server.allow).ports == tolist(["10443"])
    error_message = "Only 10443 may be open, and to no range but Google's health checks."
  }

  assert {
    condition     = google_compute_firewall.server.project == "host" && google_compute_firewall.server.target_service_accounts == toset(var.control_plane_accounts)
    error_message = "The rule must be in the network's project, and open the control plane alone."
  }

  assert {
    condition     = google_dns_managed_zone.server[0].dns_name == "join.prod.example." && google_dns_managed_zone.server[0].visibility == "private"
    error_message = "The zone must be private, and for the server's name alone."
  }
}

run "opens_the_port_directly_for_an_address" {
  command = plan

  module {
    source = "./server"
  }

  variables {
    server_name = "10.0.1.10"
  }

  assert {
    condition     = length(google_compute_forwarding_rule.server) + length(google_dns_managed_zone.server) == 0 && one(google_compute_firewall.server.source_service_accounts) == var.node_account
    error_message = "There must be a rule, and no balancer or zone."
  }
}

run "uses_existing_instance_groups" {
  command = plan

  module {
    source = "./server"
  }

  variables {
    instance_groups = ["projects/acme/zones/europe-west1-b/instanceGroups/control-plane"]
  }

  assert {
    condition     = length(google_compute_network_endpoint_group.control_plane) == 0 && one(google_compute_region_backend_service.server[0].backend).group == var.instance_groups[0]
    error_message = "The group must be the only backend."
  }
}

run "uses_an_existing_zone" {
  command = plan

  module {
    source = "./server"
  }

  variables {
    dns_zone = "prod"
  }

  override_data {
    target = data.google_dns_managed_zone.existing
    values = {
      dns_name = "prod.example."
    }
  }

  assert {
    condition     = length(google_dns_managed_zone.server) == 0 && google_dns_record_set.server[0].managed_zone == "prod"
    error_message = "The record must go in the existing zone."
  }
}

run "refuses_a_zone_for_another_domain" {
  command = plan

  module {
    source = "./server"
  }

  variables {
    dns_zone = "prod"
  }

  override_data {
    target = data.google_dns_managed_zone.existing
    values = {
      dns_name = "od.example."
    }
  }

  expect_failures = [data.google_dns_managed_zone.existing]
}
