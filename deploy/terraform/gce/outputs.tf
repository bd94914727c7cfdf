output "server_url" {
  description = "The URL that nodes give to node-join as --server."
  value       = module.server.url
}

output "rule" {
  description = "An entry for the chart's config.rules. It admits the pool, or every VM with the nodes' account in this network if there is no pool."
  value = {
    name       = "workers"
    authorizer = "gce"
    match = merge(
      {
        project        = var.project
        network        = local.network
        serviceAccount = module.nodes.service_account
      },
      # A bare name would also match a namesake in another region.
      var.user_data == null ? {} : { instanceGroup = "regions/${local.region}/instanceGroups/${module.nodes.pool_name}" },
    )
  }
}

output "pool_name" {
  description = "The managed instance group's name, or null if there is no pool."
  value       = module.nodes.pool_name
}

output "service_account" {
  description = "The email of the nodes' service account, to which you can grant roles."
  value       = module.nodes.service_account
}

output "balancer_address" {
  description = "The balancer's internal address, or null if there is no balancer."
  value       = module.server.balancer_address
}
