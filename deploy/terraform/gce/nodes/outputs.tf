output "service_account" {
  description = "The email of the nodes' service account."
  value       = local.service_account
}

output "pool_name" {
  description = "The managed instance group's name, or null."
  value       = one(google_compute_region_instance_group_manager.nodes[*].name)
}
