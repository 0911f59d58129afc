package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/cli-runtime/pkg/printers"
	kubectlget "k8s.io/kubectl/pkg/cmd/get"
)

// format is the value of -o without its argument.
func (o getOptions) format() string {
	format, _, _ := strings.Cut(*o.print.OutputFormat, "=")
	if format == "" && *o.print.TemplateFlags.TemplateArgument != "" {
		return "go-template"
	}
	return format
}

func (o getOptions) printsTable() bool { return o.format() == "" || o.format() == "wide" }

func (o getOptions) sortBy() string { return *o.print.HumanReadableFlags.SortBy }

func (o getOptions) sort(objects []runtime.Object) error {
	if o.sortBy() == "" || len(objects) < 2 {
		return nil
	}
	_, err := kubectlget.SortObjects(unstructured.UnstructuredJSONScheme, objects, o.sortBy())
	return err
}

// printSlices prints what it can read, as kubectl does, and then reports what it cannot.
func (a *app) printSlices(ctx context.Context, wanted []slice, whose string, o getOptions) error {
	var byType []reading
	var problems []error
	for _, s := range wanted {
		r, err := a.read(ctx, s, o)
		switch last := len(byType) - 1; {
		case err != nil:
			problems = append(problems, err)
		case last >= 0 && byType[last].Resource == r.Resource:
			byType[last].objects = append(byType[last].objects, r.objects...)
		default:
			byType = append(byType, r)
		}
	}
	switch {
	case len(byType) == 0:
	case o.printsTable():
		severalTypes := slices.ContainsFunc(wanted, func(s slice) bool { return s.Resource != wanted[0].Resource })
		problems = append(problems, a.printTables(byType, whose, severalTypes, o))
	default:
		problems = append(problems, a.printObjects(byType, len(wanted) == 1 && wanted[0].name != "", o))
	}
	return errors.Join(problems...)
}

func (a *app) printTables(byType []reading, whose string, withKind bool, o getOptions) error {
	printed := false
	var types []string
	for _, r := range byType {
		types = append(types, r.String())
		if len(r.objects) == 0 {
			continue
		}
		show, err := a.printerFor(r, o, withKind)
		if err := errors.Join(err, o.sort(r.objects)); err != nil {
			return err
		}
		if printed && !*o.print.NoHeaders {
			fmt.Fprintln(a.out)
		}
		printed = true
		if err := show(r.objects...); err != nil {
			return err
		}
	}
	if !printed {
		fmt.Fprintf(a.err, "%s has no %s.\n", whose, strings.Join(types, ", and no "))
	}
	return nil
}

// printObjects prints one List, or the one object that was asked for by its name.
func (a *app) printObjects(byType []reading, single bool, o getOptions) error {
	var objects []runtime.Object
	for _, r := range byType {
		objects = append(objects, r.objects...)
	}
	show, err := a.printerFor(byType[0], o, false)
	if err := errors.Join(err, o.sort(objects)); err != nil {
		return err
	}
	if single && len(objects) == 1 {
		return show(objects[0])
	}
	list := &unstructured.UnstructuredList{}
	list.SetAPIVersion("v1")
	list.SetKind("List")
	list.Object["metadata"] = map[string]any{"resourceVersion": ""}
	for _, obj := range objects {
		list.Items = append(list.Items, *obj.(*unstructured.Unstructured))
	}
	return show(list)
}

// printerFor returns a function that prints a header once, and keeps the widths of columns from call to call.
func (a *app) printerFor(r reading, o getOptions, withKind bool) (show func(...runtime.Object) error, err error) {
	flags, table := o.print.Copy(), *o.print.HumanReadableFlags
	flags.HumanReadableFlags = &table
	table.Kind, table.WithNamespace = r.GroupVersionKind.GroupKind(), r.namespaced() && r.namespace == ""
	table.ShowKind = new(withKind || *table.ShowKind)
	resourcePrinter, err := flags.ToPrinter()
	if err != nil {
		return nil, err
	}
	aligned := printers.GetNewTabWriter(a.out)
	var out io.Writer = a.out
	switch format := o.format(); {
	case o.printsTable(), strings.HasPrefix(format, "custom-columns"):
		out = aligned
	case !a.out.terminal && slices.Contains(o.print.TemplateFlags.AllowedFormats(), format):
		out = a.out.raw // A template's output is data, in which an escaped character would be a changed one.
	}
	return func(objects ...runtime.Object) error {
		if r.table != nil && len(objects) > 0 {
			objects = []runtime.Object{r.table.tableOf(objects)}
		}
		for _, obj := range objects {
			if err := resourcePrinter.PrintObj(obj, out); err != nil {
				return err
			}
		}
		return aligned.Flush()
	}, nil
}
