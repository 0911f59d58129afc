package main

import (
	"net"
	"net/http"

	"k8s.io/apimachinery/pkg/util/wait"
	genericserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/healthz"
	componentconfig "k8s.io/component-base/config"
	controllermanager "k8s.io/controller-manager/app"
)

// serve starts the endpoints of health and metrics, until the process ends. Only those of health need no credentials.
func serve(o *options, ready func(*http.Request) error) error {
	if o.serving.BindPort == 0 {
		return nil
	}
	var serving *genericserver.SecureServingInfo
	var authentication genericserver.AuthenticationInfo
	var authorization genericserver.AuthorizationInfo
	if err := o.serving.MaybeDefaultWithSelfSignedCerts("localhost", nil, []net.IP{net.IPv4(127, 0, 0, 1)}); err != nil {
		return err
	}
	if err := o.serving.ApplyTo(&serving); err != nil {
		return err
	}
	if err := o.authentication.ApplyTo(&authentication, serving, nil); err != nil {
		return err
	}
	if err := o.authorization.ApplyTo(&authorization); err != nil {
		return err
	}
	health := http.NewServeMux()
	healthz.InstallHandler(health)
	mux := controllermanager.NewBaseHandler(&componentconfig.DebuggingConfiguration{EnableProfiling: o.profiling}, health)
	healthz.InstallLivezHandler(mux)
	healthz.InstallReadyzHandler(mux, healthz.NamedCheck("group", ready))
	_, _, err := serving.Serve(controllermanager.BuildHandlerChain(mux, &authorization, &authentication), 0,
		wait.NeverStop)
	return err
}
