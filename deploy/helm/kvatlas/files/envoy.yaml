# Envoy with kvatlas as its endpoint picker. As it stands, this file runs on one machine:
#   kvatlas serve --picker-port 9002 --worker ...
#   envoy --disable-hot-restart -c envoy.yaml
static_resources:
  listeners:
    - address:
        socket_address: {address: 127.0.0.1, port_value: 8081}
      filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: kvatlas
                # A path must mean the same route to the picker as to the worker.
                normalize_path: true
                merge_slashes: true
                path_with_escaped_slashes_action: REJECT_REQUEST
                # This covers a wait in the queue, and a long answer that is not streamed.
                stream_idle_timeout: 1800s
                # Only the picker may name the address to which Envoy connects.
                early_header_mutation_extensions:
                  - name: remove-destination
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
                      mutations:
                        - remove: x-gateway-destination-endpoint
                route_config:
                  virtual_hosts:
                    - name: inference
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: workers, timeout: 0s}
                http_filters:
                  - name: kvatlas
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: picker}
                      # Without the picker, a request would have no key check and no salt.
                      failure_mode_allow: false
                      message_timeout: 1800s
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        response_body_mode: NONE
                        # This keeps the picker's stream open until the answer ends.
                        response_trailer_mode: SEND
                  - name: router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                      suppress_envoy_headers: true
  clusters:
    - name: workers
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      connect_timeout: 5s
      original_dst_lb_config: {use_http_header: true, http_header_name: x-gateway-destination-endpoint}
      # The picker applies the limits. Envoy's own would stop at 1,024 requests.
      circuit_breakers:
        thresholds:
          - {max_connections: 100000, max_pending_requests: 100000, max_requests: 100000}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          # Engines close an idle connection after 5 seconds, which must not meet a new request.
          common_http_protocol_options: {idle_timeout: 3s}
          explicit_http_config:
            http_protocol_options: {}
    - name: picker
      type: STATIC
      connect_timeout: 5s
      circuit_breakers:
        thresholds:
          - {max_connections: 100000, max_pending_requests: 100000, max_requests: 100000}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options: {}
      load_assignment:
        cluster_name: picker
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 9002}
