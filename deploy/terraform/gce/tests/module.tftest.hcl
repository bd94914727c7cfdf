# The module as a user calls it: what it derives, its outputs, and the input that it refuses. The network is a Shared VPC.

mock_provider "google" {
  mock_data "google_compute_instance" {
    defaults = {
      metadata        = { ssh-keys = "public" }
      service_account = [{ email = "control-plane@acme.iam.gserviceaccount.com", scopes = ["https://www.googleapis.com/auth/cloud-platform"] }]
      network_interface = [{
        network                     = "https://www.googleapis.com/compute/v1/projects/host/global/networks/shared"
        subnetwork                  = "https://www.googleapis.com/compute/v1/projects/host/regions/europe-west1/subnetworks/prod"
        network_ip                  = "10.0.1.10"
        access_config               = []
        alias_ip_range              = []
        igmp_query                  = ""
        internal_ipv6_prefix_length = 0
        ipv6_access_config          = []
        ipv6_access_type            = ""
        ipv6_address                = ""
        name                        = "nic0"
        network_attachment          = ""
        nic_type                    = ""
        parent_nic_name             = ""
        queue_count                 = 0
        stack_type                  = "IPV4_ONLY"
        subnetwork_project          = "host"
        vlan                        = 0
      }]
    }
  }

  mock_data "google_compute_subnetwork" {
    defaults = {
      network = "https://www.googleapis.com/compute/v1/projects/host/global/networks/shared"
    }
  }

  mock_resource "google_service_account" {
    defaults = {
      email = "workers@acme.iam.gserviceaccount.com"
    }
  }

  mock_resource "google_project_iam_custom_role" {
    defaults = {
      name = "projects/acme/roles/join_prod"
    }
  }
}

variables {
  cluster_name            = "prod"
  server_name             = "join.prod.example"
  project                 = "acme"
  control_plane_instances = ["europe-west1-b/control-plane-1", "europe-west1-c/control-plane-2"]
  service_account         = "workers@acme.iam.gserviceaccount.com"
  pool_name               = "workers"
  user_data               = "#cloud-config"
  node_image              = "projects/acme/global/images/node"
}

run "admits_exactly_the_pool" {
  command = plan

  assert {
    condition = output.rule.match == {
      project        = "acme"
      network        = "projects/host/global/networks/shared"
      serviceAccount = "workers@acme.iam.gserviceaccount.com"
      instanceGroup  = "regions/europe-west1/instanceGroups/workers"
    }
    error_message = "The rule must name the project, network, account and group."
  }

  assert {
    condition     = output.server_url == "https://join.prod.example:10443" && local.network_project == "host"
    error_message = "The URL must have the name and port, and the network's project must be the host."
  }
}

# A plan for the pool alone has in it only what the pool waits for.
run "makes_the_pool_after_the_dns_record" {
  command = plan

  plan_options {
    target = [module.nodes.google_compute_region_instance_group_manager.nodes]
  }

  assert {
    condition     = module.server.record_name == "join.prod.example."
    error_message = "The pool must wait for the record."
  }
}

run "makes_only_an_identity_and_firewall_without_user_data" {
  command = plan

  variables {
    user_data  = null
    node_image = null
  }

  assert {
    condition     = output.pool_name == null && !contains(keys(output.rule.match), "instanceGroup")
    error_message = "There must be no group."
  }
}

run "shortens_a_long_cluster_name" {
  command = plan

  variables {
    cluster_name = "_Prod_EU.a-very-long-name.clusters.of-a-large-department.example.com"
    pool_name    = null
    network      = "shared"
    zone         = "europe-west1-d"
  }

  assert {
    condition     = can(regex("^[a-z][a-z0-9-]{0,61}[a-z0-9]$", output.pool_name))
    error_message = "The name must be valid for a group."
  }
}

run "looks_up_no_vm_when_given_details" {
  command = plan

  variables {
    control_plane_instances = ["europe-west1-b/control-plane-1"]
    control_plane_details = {
      "europe-west1-b/control-plane-1" = {
        address         = "10.0.1.10"
        subnetwork      = "projects/host/regions/europe-west1/subnetworks/prod"
        service_account = "control-plane@acme.iam.gserviceaccount.com"
      }
    }
  }

  assert {
    condition     = length(data.google_compute_instance.control_plane) == 0 && output.rule.match.network == "projects/host/global/networks/shared"
    error_message = "No VM may be read into the state."
  }
}

run "refuses_to_copy_user_data_into_the_state" {
  command = plan

  override_data {
    target = data.google_compute_instance.control_plane
    values = {
      metadata        = { user-data = "secret" }
      service_account = [{ email = "control-plane@acme.iam.gserviceaccount.com", scopes = ["https://www.googleapis.com/auth/cloud-platform"] }]
      network_interface = [{
        network                     = "https://www.googleapis.com/compute/v1/projects/host/global/networks/shared"
        subnetwork                  = "https://www.googleapis.com/compute/v1/projects/host/regions/europe-west1/subnetworks/prod"
        network_ip                  = "10.0.1.10"
        access_config               = []
        alias_ip_range              = []
        igmp_query                  = ""
        internal_ipv6_prefix_length = 0
        ipv6_access_config          = []
        ipv6_access_type            = ""
        ipv6_address                = ""
        name                        = "nic0"
        network_attachment          = ""
        nic_type                    = ""
        parent_nic_name             = ""
        queue_count                 = 0
        stack_type                  = "IPV4_ONLY"
        subnetwork_project          = "host"
        vlan                        = 0
      }]
    }
  }

  expect_failures = [data.google_compute_subnetwork.cluster]
}

run "refuses_a_vm_without_the_compute_scope" {
  command = plan

  override_data {
    target = data.google_compute_instance.control_plane
    values = {
      service_account = [{ email = "control-plane@acme.iam.gserviceaccount.com", scopes = ["https://www.googleapis.com/auth/logging.write"] }]
    }
  }

  expect_failures = [data.google_compute_instance.control_plane]
}

run "refuses_another_network" {
  command = plan

  variables {
    network = "red"
  }

  expect_failures = [data.google_compute_instance.control_plane]
}

run "refuses_the_control_planes_account" {
  command = plan

  variables {
    service_account = "control-plane@acme.iam.gserviceaccount.com"
  }

  expect_failures = [data.google_compute_subnetwork.cluster]
}

run "refuses_the_control_planes_account_as_a_workers" {
  command = plan

  variables {
    worker_service_accounts = ["control-plane@acme.iam.gserviceaccount.com"]
  }

  expect_failures = [data.google_compute_subnetwork.cluster]
}

run "refuses_a_url_as_the_server_name" {
  command = plan

  variables {
    server_name = "https://join.prod.example"
  }

  expect_failures = [var.server_name]
}

run "refuses_a_zone_for_a_whole_domain" {
  command = plan

  variables {
    server_name = "example.com"
  }

  expect_failures = [var.server_name]
}

run "refuses_etcd_as_the_api_server" {
  command = plan

  variables {
    api_server_port = 2379
  }

  expect_failures = [var.api_server_port]
}

run "refuses_a_range_that_includes_etcd" {
  command = plan

  variables {
    extra_control_plane_ports = [{ protocol = "tcp", from = 2000, to = 3000 }]
  }

  expect_failures = [var.extra_control_plane_ports]
}

run "refuses_a_pool_with_no_image" {
  command = plan

  variables {
    node_image = null
  }

  expect_failures = [var.node_image]
}

run "refuses_empty_user_data" {
  command = plan

  variables {
    user_data = ""
  }

  expect_failures = [var.user_data]
}

run "refuses_a_private_key_in_user_data" {
  command = plan

  variables {
    user_data = "#cloud-config\n# -----BEGIN EC PRIVATE KEY-----"
  }

  expect_failures = [var.user_data]
}

run "refuses_a_zone_that_hides_the_metadata_server" {
  command = plan

  variables {
    server_name = "google.internal"
  }

  expect_failures = [var.server_name]
}

run "refuses_two_regions" {
  command = plan

  variables {
    control_plane_instances = ["europe-west1-b/a", "europe-west10-b/b"]
  }

  expect_failures = [var.control_plane_instances]
}

run "refuses_a_zone_in_another_region" {
  command = plan

  variables {
    zone = "europe-west10-b"
  }

  expect_failures = [var.zone]
}

run "refuses_the_default_account" {
  command = plan

  variables {
    service_account        = "1-compute@developer.gserviceaccount.com"
    create_service_account = false
  }

  expect_failures = [var.service_account]
}

run "refuses_to_make_an_account_of_another_project" {
  command = plan

  variables {
    service_account = "workers@other.iam.gserviceaccount.com"
  }

  expect_failures = [var.service_account]
}

run "refuses_the_internet_as_a_pod_range" {
  command = plan

  variables {
    pod_cidrs = ["0.0.0.0/0"]
  }

  expect_failures = [var.pod_cidrs]
}

run "refuses_a_label_with_capitals" {
  command = plan

  variables {
    labels = { cluster = "Prod" }
  }

  expect_failures = [var.labels]
}
